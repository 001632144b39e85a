"""What a model is to megazero: its layers, its rules, and its form on the Hugging Face Hub."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from megazero.config.layout import LayoutConfig
from megazero.config.model import ModelConfig

if TYPE_CHECKING:  # Flags are resolved without torch.
    from torch import nn

    from megazero.config.huggingface import HfConfig
    from megazero.models.context import BuildContext


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A decoder: an embedding, `num_layers` blocks and a head. See docs/custom-models.md."""

    model_type: str  # Checkpoints store it, and load only into a model of the same type.

    # Each makes an nn.Module. None is megazero.nn's Embedding, TransformerBlock or LMHead.
    embedding: "Callable[[BuildContext], nn.Module] | None" = None
    block: "Callable[[BuildContext, int], nn.Module] | None" = None
    head: "Callable[[BuildContext], nn.Module] | None" = None

    # The model's own settings, with their defaults. --model-options changes them.
    options: Mapping[str, bool | int | float | str] = field(default_factory=dict)
    # A sentence for each reason why a layout cannot run the model.
    check_layout: Callable[[ModelConfig, LayoutConfig], Iterable[str]] | None = None
    # `verify` shrinks the sizes that it knows. This may shrink those among the options.
    miniature: Callable[[ModelConfig], ModelConfig] | None = None

    # A config.json of this `model_type`, both ways.
    from_hf: "Callable[[HfConfig], ModelConfig] | None" = None
    to_hf: Callable[[ModelConfig], dict[str, Any]] | None = None
    # Our module's or parameter's name -> theirs. {} is the block's number, and a fused module
    # lists one name for each of its segments. In a stack of experts, a second {} is the expert's.
    hf_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    hf_transposed: bool = False  # Their blocks keep matrices as [in, out].

    def __post_init__(self) -> None:
        if not (isinstance(self.model_type, str) and self.model_type):
            raise TypeError(f"model_type must be a name, not {self.model_type!r}")
        for key, default in self.options.items():
            if type(default) not in (bool, int, float, str):
                raise TypeError(f"the option {key} must be a number, a bool or text: {default!r}")

    @property
    def has_own_layers(self) -> bool:
        return any((self.embedding, self.block, self.head))


DECODER = ModelSpec(model_type="decoder")  # What the flags describe.
