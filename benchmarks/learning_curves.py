"""The manual's pictures of one run, on the text that ships with Python. It needs matplotlib.

python -m benchmarks.learning_curves docs/learning-curves.png
python -m benchmarks.learning_curves --methods docs/fp8-and-muon.png
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from megazero.tools.demo import prepare_text, run_command

RUN = """
    --num-layers 4 --hidden-size 256 --num-attention-heads 4 --seq-length 64 --swiglu
    --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --attention-dropout 0 --hidden-dropout 0.05 --micro-batch-size 16 --global-batch-size 16
    --train-iters 200 --lr 1e-3 --lr-warmup-iters 20 --adam-beta2 0.95 --eval-iters 0
"""
LAYOUTS = {
    "one process": "",
    "TP2 x PP2 x DP2, ZeRO-3": (
        "--tp 2 --pp 2 --dp 2 --zero-stage 3 --sequence-parallel --micro-batch-size 4"
    ),
}
METHODS = {
    "AdamW, bf16": "--bf16",
    "AdamW, FP8": "--bf16 --fp8-format e4m3 --fp8-recipe blockwise",
    "Muon, bf16": "--bf16 --optimizer muon --muon-extra-scale-factor 0.2",
}
_STYLES = ("#9ecae1", 4), ("#08306b", 1), ("#d95f02", 1)
_LAST = 20  # Iterations, whose mean is the final loss.


def train(runs: Mapping[str, str]) -> dict[str, list[float]]:
    curves = {}
    with tempfile.TemporaryDirectory() as folder:
        data, metrics = prepare_text(Path(folder)), Path(folder, "metrics.jsonl")
        for name, flags in runs.items():
            run_command("pretrain", *f"{RUN} {flags}".split(), *data, "--metrics-file", metrics)
            curves[name] = [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]
    return curves


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("picture")
    parser.add_argument("--methods", action="store_true", help="AdamW, FP8 and Muon, not layouts")
    flags = parser.parse_args()
    curves = train(METHODS if flags.methods else LAYOUTS)
    figure = Figure(figsize=(7, 3.2), layout="tight")
    axes = figure.subplots()
    for (name, losses), (color, width) in zip(curves.items(), _STYLES, strict=False):
        label = f"{name}: {statistics.fmean(losses[-_LAST:]):.3f}" if flags.methods else name
        axes.plot(range(1, len(losses) + 1), losses, label=label, color=color, linewidth=width)
    title = f"With the mean of the last {_LAST} iterations"
    if not flags.methods:
        gap = max(abs(a - b) for a, b in zip(*curves.values(), strict=True))
        title = f"Largest difference: {gap:.1e}"
    axes.set(xlabel="iteration", ylabel="training loss", title=title)
    axes.legend(frameon=False)
    figure.savefig(flags.picture, dpi=110)


if __name__ == "__main__":
    main()
