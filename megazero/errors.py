"""The two failures that a command reports in a few lines, without a traceback."""


class UsageError(ValueError):
    """A setting or a file is wrong. The message gives the values and what to change."""

    exit_status = 2


class RunError(RuntimeError):
    """A run that started well cannot go on."""

    exit_status = 1
