"""Notices, through the logger "megazero". A program may give that logger handlers of its own."""

import io
import logging
import sys


def prefixed(text: object) -> str:
    """For output that must not depend on how logging is set up: errors, and a run's own log."""
    return f"megazero: {text}"


def escape_unencodable_output() -> None:
    """A user's text may have characters that the locale lacks, which must not end the command."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up now, as a script may have replaced it. One write keeps ranks' lines apart.
        try:
            sys.stderr.write(prefixed(record.getMessage()) + "\n")
            sys.stderr.flush()
        except (OSError, ValueError, AttributeError):  # A lost reader costs a notice, never a run.
            pass


logger = logging.getLogger("megazero")
logger.addHandler(_Handler())
logger.setLevel(logging.WARNING)
logger.propagate = False
