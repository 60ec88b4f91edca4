"""Plan, resume, produce, store and grade, in this process or on Ray. Start at `producer`."""
