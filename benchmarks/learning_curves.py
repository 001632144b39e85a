"""The README's picture: one run in one process and in a 3D layout.

    python -m benchmarks.learning_curves docs/learning-curves.png

It trains on the text that ships with Python, and needs matplotlib.
"""

import json
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

from megazero.tools.demo import prepare_text, run_command

RUN = """
    --num-layers 4 --hidden-size 256 --num-attention-heads 4 --seq-length 64 --swiglu
    --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --attention-dropout 0 --hidden-dropout 0.05 --micro-batch-size 4 --global-batch-size 16
    --train-iters 200 --lr 2e-3 --lr-warmup-iters 20 --adam-beta2 0.95 --eval-iters 0
"""
LAYOUTS = {
    "one process": "--micro-batch-size 16",
    "TP2 x PP2 x DP2, ZeRO-3": "--tp 2 --pp 2 --dp 2 --zero-stage 3 --sequence-parallel",
}


def main(picture: str) -> None:
    curves = {}
    with tempfile.TemporaryDirectory() as folder:
        data, metrics = prepare_text(Path(folder)), Path(folder, "metrics.jsonl")
        for name, flags in LAYOUTS.items():
            run_command("pretrain", *f"{RUN} {flags}".split(), *data, "--metrics-file", metrics)
            curves[name] = [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]
    gap = max(abs(a - b) for a, b in zip(*curves.values(), strict=True))
    figure = Figure(figsize=(7, 3.2), layout="tight")
    axes = figure.subplots()
    styles = {"color": "#9ecae1", "linewidth": 4}, {"color": "#08306b", "linewidth": 1}
    for (name, losses), style in zip(curves.items(), styles, strict=True):
        axes.plot(range(1, len(losses) + 1), losses, label=name, **style)
    axes.set(xlabel="iteration", ylabel="training loss", title=f"Largest difference: {gap:.1e}")
    axes.legend(frameon=False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
