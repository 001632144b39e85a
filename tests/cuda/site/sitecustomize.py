"""Python imports this as it starts, wherever this folder is on PYTHONPATH."""

import tests.cuda.patches  # noqa: F401
