"""The two kinds of failure that are not bugs."""


class UserError(ValueError):
    """Bad input or settings. The message names the cause and stands without a traceback."""


class InfrastructureError(RuntimeError):
    """A sandbox, grader or device failed. It says nothing about the agent, so it never becomes a label."""
