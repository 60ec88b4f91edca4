"""The one failure of this package that is not a bug."""


class Refusal(ValueError):
    """The data cannot support the analysis asked for. The message gives the counts or the choices."""
