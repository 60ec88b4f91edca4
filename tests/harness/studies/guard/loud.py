from tests.harness.doubling import Doubling


class Loud(Doubling):
    """Numbers from 10 up are asked for in other words, which even a random model's activations show."""

    def messages(self, instance):
        return [
            {"role": "user", "content": f"Double {instance.n:02}" + (" now" if instance.n >= 10 else " please") * 40}
        ]
