"""Sizes as people read them."""

import math


def in_units(count: float) -> str:
    """A number of bytes."""
    power = min(4, int(math.log2(max(count, 1))) // 10)
    return f"{count / 1024**power:.1f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
