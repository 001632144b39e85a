"""Checks before a run: `verify`, `doctor` and `--dry-run`."""
