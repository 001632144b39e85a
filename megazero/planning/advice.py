"""What to change when no layout fits."""

import math
from collections.abc import Iterable, Iterator

from megazero.config.axes import AXES
from megazero.config.flag import dashed, key_of
from megazero.config.gpus import GPUS
from megazero.config.units import in_units
from megazero.config.values import listing
from megazero.planning.cluster import USABLE_MEMORY
from megazero.planning.memory import fullest_rank
from megazero.planning.report import layout_flags
from megazero.planning.search import Planner

_MOST_GPUS = 2**17
_FEWER_GPUS = 64  # How far below a count that divides nothing to look for one that does.


def explain_failure(planner: Planner) -> str:
    cluster, gpus = planner.cluster, planner.cluster.gpus
    peaks = {layout: fullest_rank(planner.shares(layout)).peak for layout in planner.leanest()}
    remedies = list(_other_flags(planner))
    if peaks:
        layout = min(peaks, key=peaks.__getitem__)
        problem = (
            f"no layout fits on {gpus} GPUs: the leanest needs {in_units(peaks[layout])} per GPU, "
            f"and tensors may take {in_units(cluster.usable_bytes)}\n  ({layout_flags(layout)})"
        )
        needed = peaks[layout] / USABLE_MEMORY / 2**30
        names = [gpu.name for gpu in GPUS if gpu.memory_gib >= needed and not cluster.cpu]
        examples = f", as on {' or '.join(names)}" if names else ""
        remedies.append(f"{needed:,.1f} GiB per GPU{examples}")
    else:
        problem = f"no layout of {gpus} GPUs can run this model and batch: {_obstacle(planner)}"
        remedies += _first_count(planner, range(gpus - 1, max(0, gpus - _FEWER_GPUS), -1))
    counts = (gpus * 2**power for power in range(1, (_MOST_GPUS // gpus).bit_length()))
    remedies += _first_count(planner, counts)
    if not remedies:
        return f"{problem}\nTry another --global-batch-size, or fewer layout flags"
    return "\n  - ".join([f"{problem}\nEach of these would work:", *remedies])


def _works(planner: Planner) -> bool:
    return any(map(planner.fits, planner.leanest()))


def _obstacle(planner: Planner) -> str:
    """The trainer's objection to the layout that the fixed flags give on their own."""
    fixed, gpus = planner.request.fixed, planner.cluster.gpus
    sizes = {axis.name: fixed.get(key_of(axis.flag), 1) for axis in AXES}
    sizes["data"] = fixed.get("data_parallel_size", max(1, gpus // math.prod(sizes.values())))
    problems = planner.problems(planner.request.layout(sizes))
    return "; ".join(problems) or "the layout flags rule out every grid"


def _other_flags(planner: Planner) -> Iterator[str]:
    fixed = planner.request.fixed
    if fixed and _works(planner.varied(fixed={})):
        yield f"leaving out {listing(map(dashed, fixed), 'and')}"
    for names in (["offload_optimizer"], ["offload_optimizer", "offload_param"]):
        if not planner.cluster.cpu and _works(
            planner.varied(fixed=fixed | dict.fromkeys(names, True))
        ):
            yield " ".join(map(dashed, names))
            return


def _first_count(planner: Planner, counts: Iterable[int]) -> list[str]:
    return next(([f"--gpus {n}"] for n in counts if _works(planner.varied(gpus=n))), [])
