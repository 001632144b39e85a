"""Settings as frozen dataclasses, and their readers. Nothing here imports torch."""
