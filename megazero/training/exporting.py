"""The configs and the tokenizer of an export, with all that the run's source model had."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megazero.checkpoint.export_tokenizer import complete_tokenizer
from megazero.checkpoint.reader import Checkpoint
from megazero.config.files import read_mapping
from megazero.data.chat.template import ChatTemplate
from megazero.data.tokenizers import HuggingFaceTokenizer, Tokenizer
from megazero.models.registry import hf_from_model
from megazero.models.spec import ModelSpec
from megazero.training.hub_record import CONFIG, GENERATION_CONFIG, SOURCE_TOKENIZER
from megazero.training.run_metadata import stored_model, stored_record, stored_settings

_TOKEN_IDS = ("bos_token_id", "eos_token_id")


def exported_configs(
    checkpoint: Checkpoint, spec: ModelSpec, tokenizer: Tokenizer
) -> dict[str, dict[str, Any]]:
    """By file name."""
    sources = _sources(checkpoint)
    source = sources.get("config.json")
    config = hf_from_model(stored_model(checkpoint), spec, source)
    if source is None or not _has_its_tokens(checkpoint, tokenizer):
        documents = {"config.json": config | dict.fromkeys(_TOKEN_IDS, tokenizer.eod)}
    else:  # It may have become another family's, whose keys are written afresh.
        ids = {key: source[key] for key in _TOKEN_IDS if key in source}
        documents = sources | {"config.json": ids | config}
    if stored_record(checkpoint)["config"]["data"].get("chats"):
        # The template that it learnt may end a turn with a token that the source did not stop at.
        generation = documents.get("generation_config.json", {})
        ends = _ends_in([generation]) or _ends_in([documents["config.json"]])
        if (end := end_of_turn(tokenizer)) not in (None, *ends):
            documents["generation_config.json"] = generation | {"eos_token_id": [*ends, end]}
    return documents


def end_of_turn(tokenizer: Tokenizer) -> int | None:
    """Of a tokenizer that has a chat template."""
    assert isinstance(tokenizer, HuggingFaceTokenizer)
    return tokenizer.added_tokens().get(ChatTemplate(tokenizer).end_of_turn or "")


def export_tokenizer(checkpoint: Checkpoint, tokenizer: Tokenizer, folder: Path) -> str | None:
    """The run's own, or else its source model's. May give a notice."""
    saved, theirs = tokenizer.save(folder), list(filter(checkpoint.has, SOURCE_TOKENIZER))
    if saved.kind != "null" or not theirs:
        return complete_tokenizer(saved, folder, tokenizer.eod)
    for name in theirs:
        shutil.copyfile(checkpoint.verified_path(name), folder / Path(name).name)
    return None


def source_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The config.json of the model that the run started from."""
    return _sources(checkpoint)["config.json"]


def end_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer) -> set[int | None]:
    """A chat model ends a turn with another token than a document."""
    theirs = _source_ends(checkpoint) if _has_its_tokens(checkpoint, tokenizer) else []
    return {tokenizer.eod, *theirs}


def _sources(checkpoint: Checkpoint) -> dict[str, dict[str, Any]]:
    names = filter(checkpoint.has, (CONFIG, GENERATION_CONFIG))
    return {Path(name).name: read_mapping(checkpoint.verified_path(name)) for name in names}


def _source_ends(checkpoint: Checkpoint) -> list[int]:
    return _ends_in(_sources(checkpoint).values())


def _ends_in(configs: Iterable[dict[str, Any]]) -> list[int]:
    stated = (config.get("eos_token_id") for config in configs)
    lists = (ids if isinstance(ids, list) else [ids] for ids in stated)
    return [token for ids in lists for token in ids if isinstance(token, int)]


def _has_its_tokens(checkpoint: Checkpoint, tokenizer: Tokenizer) -> bool:
    """Whether the source's special tokens hold: they do unless the run had another tokenizer."""
    settings = stored_settings(checkpoint)
    source = settings.get("init_from_hf") or settings.get("hf_config")
    own = (
        source
        and not settings.get("vocab_file")
        and settings.get("tokenizer_model") in (None, source)
    )
    textless = stored_record(checkpoint)["tokenizer"]["kind"] == "null"
    return bool(own or textless or tokenizer.eod in _source_ends(checkpoint))
