"""From the measurements of steered arms to a verdict on a direction."""
