"""Starts a run from a Hugging Face model's weights."""

from collections.abc import Sequence

from megazero.checkpoint.errors import on_first_rank
from megazero.checkpoint.huggingface import HuggingFaceWeights
from megazero.config.huggingface import HfConfig, read_quantization
from megazero.config.lora import is_adapter
from megazero.config.resolve_model import source_config
from megazero.config.run import RunConfig
from megazero.distributed.topology import Topology
from megazero.models.registry import family_of, model_from_hf
from megazero.models.spec import ModelSpec
from megazero.sharding.spec import ParamSpec

_SHOWN = 8


def open_weights(source: str, own: ModelSpec) -> HuggingFaceWeights:
    config_json = source_config(source)
    tied = model_from_hf(config_json, own).tied_embeddings
    family = own if own.hf_names else family_of(config_json, own)
    block = read_quantization(HfConfig(config_json))
    return HuggingFaceWeights(source, family, tied=tied, scaled_block=block)


def must_untie(config: RunConfig, topology: Topology) -> bool:
    """Collective. It takes the weights to tell, so it is not known before the ranks start."""
    source, spec = config.training.init_from_hf, config.plugins.spec
    if not (source and config.model.tied_embeddings):
        return False
    activity = f"reading {source}"
    return on_first_rank(topology, activity, lambda: open_weights(source, spec).has_own_head())


def mismatches(weights: HuggingFaceWeights, specs: Sequence[ParamSpec], source: str) -> list[str]:
    """Notices of what only one side has. `specs` are the whole model's."""
    notices = []
    if unread := weights.left_over(specs):
        notices.append(f"the model has no place for these tensors of {source}: {_some(unread)}")
    if new := [s.name for s in specs if not (weights.knows(s) or is_adapter(s.name))]:
        notices.append(f"these parameters are not in {source}, and start afresh: {_some(new)}")
    return notices


def _some(names: Sequence[str]) -> str:
    more = f", and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more
