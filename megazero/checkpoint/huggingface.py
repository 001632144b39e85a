"""Our parameters as the tensors of transformers' GPT-2 and Llama."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from megazero.config.hub import locate
from megazero.config.model import ModelConfig
from megazero.errors import UsageError
from megazero.sharding.boxes import Box, LocalChunk
from megazero.sharding.spec import ParamSpec

# Our module -> theirs. {} is the block's number; a fused module lists one for each segment.
_GPT2 = {
    "embedding": ["transformer.wte"],
    "positions": ["transformer.wpe"],
    "layers.{}.attention_norm": ["transformer.h.{}.ln_1"],
    "layers.{}.attention.qkv": ["transformer.h.{}.attn.c_attn"],
    "layers.{}.attention.out": ["transformer.h.{}.attn.c_proj"],
    "layers.{}.mlp_norm": ["transformer.h.{}.ln_2"],
    "layers.{}.mlp.up": ["transformer.h.{}.mlp.c_fc"],
    "layers.{}.mlp.down": ["transformer.h.{}.mlp.c_proj"],
    "final_norm": ["transformer.ln_f"],
    "output": ["lm_head"],
}
_LLAMA = {
    "embedding": ["model.embed_tokens"],
    "layers.{}.attention_norm": ["model.layers.{}.input_layernorm"],
    "layers.{}.attention.qkv": [f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"],
    "layers.{}.attention.out": ["model.layers.{}.self_attn.o_proj"],
    "layers.{}.mlp_norm": ["model.layers.{}.post_attention_layernorm"],
    "layers.{}.mlp.up": ["model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"],
    "layers.{}.mlp.down": ["model.layers.{}.mlp.down_proj"],
    "final_norm": ["model.norm"],
    "output": ["lm_head"],
}


@dataclass(frozen=True)
class Counterpart:
    """A Hugging Face tensor, and the box of our logical tensor that it is."""

    name: str
    box: Box
    transposed: bool  # GPT-2's blocks keep their matrices as [in, out].


def counterparts(spec: ParamSpec, config: ModelConfig) -> list[Counterpart]:
    gpt2 = config.positions == "learned"
    module, kind = spec.name.rsplit(".", 1)
    numbers = re.findall(r"\d+", module)
    modules = (_GPT2 if gpt2 else _LLAMA)[re.sub(r"\d+", "{}", module)]
    names = [f"{theirs.format(*numbers)}.{kind}" for theirs in modules]
    whole = Box.whole(spec.shape)
    if len(names) == 1:
        return [Counterpart(names[0], whole, gpt2 and bool(numbers) and len(spec.shape) == 2)]
    found, start = [], 0
    for name, segment in zip(names, spec.segments, strict=True):
        found.append(Counterpart(name, whole.along(0, start, segment.length), False))
        start += segment.length
    return found


def weight_files(name_or_dir: str) -> list[Path]:
    """The model's safetensors files, downloaded if need be."""
    try:
        return [locate(name_or_dir, "model.safetensors")]
    except UsageError as single:
        try:
            index = locate(name_or_dir, "model.safetensors.index.json")
        except UsageError:
            raise UsageError(f"{single}\nWeights are read from safetensors files only.") from None
    try:
        names = sorted(set(json.loads(index.read_text())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{index} is not an index of weights: {error!r}") from None
    return [locate(name_or_dir, name) for name in names]


class HuggingFaceWeights:
    """Reads just the boxes that are asked for."""

    def __init__(self, name_or_dir: str, config: ModelConfig) -> None:
        self._source = name_or_dir
        self._config = config
        self._files: dict[str, Any] = {}
        for path in weight_files(name_or_dir):
            try:
                file = safe_open(path, "pt")
            except SafetensorError as error:
                raise UsageError(f"{path} is damaged: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)

    def read(self, part: LocalChunk) -> None:
        for theirs in counterparts(part.spec, self._config):
            if wanted := theirs.box.overlap(part.box):
                step = -1 if theirs.transposed else 1
                stored = self._open(theirs.name, theirs.box.shape[::step])
                values = stored[wanted.within(theirs.box).slices[::step]]
                target = part.view[wanted.within(part.box).slices]
                target.copy_(values.T if theirs.transposed else values)

    def _open(self, name: str, shape: tuple[int, ...]) -> Any:
        # A model saved without its head, as GPT-2 was, lacks the first word of each name.
        found = next((key for key in (name, name.partition(".")[2]) if key in self._files), None)
        if found is None:
            raise UsageError(f"{self._source} has no tensor {name}")
        stored = self._files[found].get_slice(found)
        if tuple(stored.get_shape()) != shape:
            raise UsageError(
                f"{found} of {self._source} has the shape {tuple(stored.get_shape())}, "
                f"but its config.json calls for {shape}"
            )
        return stored
