"""A LoRA checkpoint's adapters: as PEFT's files, or merged into the base model's weights."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megazero.checkpoint import storage
from megazero.checkpoint.huggingface import HuggingFaceWeights, TensorMap
from megazero.checkpoint.reader import Checkpoint
from megazero.checkpoint.tensor_file import encode
from megazero.config.lora import ALL_LINEARS, peft_modules, split_matrix
from megazero.config.model import ModelConfig
from megazero.sharding.boxes import Box, LocalChunk
from megazero.sharding.spec import ParamSpec


class _Adapted(NamedTuple):
    """One of PEFT's modules."""

    block: int
    matrix: str
    linear: str  # Its name in the checkpoint, without ".weight" or ".lora.A".
    weight: Box  # Its rows of that linear's weight, of A and of B.
    a: Box
    b: Box

    def read(self, checkpoint: Checkpoint, which: str, box: Box) -> Tensor:
        values = torch.empty(box.shape, dtype=torch.float32, device="cpu")
        checkpoint.read_into(values, f"{self.linear}.lora.{which}", box)
        return values


def _adapted(model: ModelConfig, specs: Mapping[str, ParamSpec]) -> Iterator[_Adapted]:
    rank = model.lora_rank
    assert rank is not None
    a_rows, b_rows = Counter[str](), Counter[str]()  # Of the matrices before, in the same linear.
    for block in range(model.num_layers):
        for matrix in model.lora_matrices:
            path, segment = split_matrix(matrix)
            spec = specs[f"{(linear := f'layers.{block}.{path}')}.weight"]
            weight = Box.whole(spec.shape)
            if segment is not None:
                lengths = [each.length for each in spec.segments]
                weight = weight.along(0, sum(lengths[:segment]), lengths[segment])
            outputs, inputs = weight.shape
            a, b = (
                Box((a_rows[linear], 0), (rank, inputs)),
                Box((b_rows[linear], 0), (outputs, rank)),
            )
            yield _Adapted(block, matrix, linear, weight, a, b)
            a_rows[linear] += rank
            b_rows[linear] += outputs


class MergedWeights:
    """Reads as a checkpoint of the whole model does: W + alpha / rank * B @ A, in fp32."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        base: HuggingFaceWeights,
        model: ModelConfig,
        specs: Mapping[str, ParamSpec],
    ) -> None:
        assert model.lora_alpha and model.lora_rank
        self._checkpoint, self._base, self._specs = checkpoint, base, specs
        self._scale = model.lora_alpha / model.lora_rank
        self._adapted: dict[str, list[_Adapted]] = defaultdict(list)
        for adapted in _adapted(model, specs):
            self._adapted[f"{adapted.linear}.weight"].append(adapted)

    def read_into(self, target: Tensor, name: str, box: Box) -> None:
        values = torch.empty(box.shape, dtype=torch.float32, device="cpu")
        self._base.read(LocalChunk(self._specs[name], box, values, True))
        for adapted in self._adapted[name]:
            if wanted := adapted.weight.overlap(box):
                rows, columns = wanted.within(adapted.weight).slices
                a = adapted.read(self._checkpoint, "A", adapted.a)[:, columns]
                b = adapted.read(self._checkpoint, "B", adapted.b)[rows]
                values[wanted.within(box).slices].addmm_(b, a, alpha=self._scale)
        target.detach().copy_(values)


def write_peft_weights(
    checkpoint: Checkpoint,
    model: ModelConfig,
    specs: Mapping[str, ParamSpec],
    family: TensorMap,
    dtype: torch.dtype,
    folder: Path,
) -> None:
    modules = peft_modules(model, family.hf_names)
    tensors = {
        f"base_model.model.{modules[x.matrix].format(x.block)}.lora_{which}.weight": (x, which, box)
        for x in _adapted(model, specs)
        for which, box in (("A", x.a), ("B", x.b))
    }
    declared = {name: (dtype, box.shape) for name, (_, _, box) in tensors.items()}
    values = (x.read(checkpoint, which, box).to(dtype) for x, which, box in tensors.values())
    path = folder / "adapter_model.safetensors"
    storage.write_file(path, encode(declared, values, portable=True))


def peft_config(
    model: ModelConfig, family: TensorMap, base: str, revision: str | None
) -> dict[str, Any]:
    targets = set(model.lora_targets)
    if ALL_LINEARS in targets:
        modules = peft_modules(model, family.hf_names).values()
        targets = {module.rpartition(".")[2] for module in modules}
    assert model.lora_alpha is not None
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": model.lora_rank,
        "lora_alpha": int(model.lora_alpha) if model.lora_alpha % 1 == 0 else model.lora_alpha,
        "lora_dropout": model.lora_dropout,
        "target_modules": sorted(targets),
        "fan_in_fan_out": family.hf_transposed,
        "bias": "none",
        "inference_mode": True,
    }
