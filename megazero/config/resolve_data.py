"""From flags to a DataConfig and a TokenizerConfig."""

import re
from pathlib import Path

from megazero.config.data import Blend, ChatConfig, DataConfig, TokenizerConfig
from megazero.config.flag import dashed
from megazero.config.model import ModelConfig
from megazero.config.settings import Settings
from megazero.config.tokenizer import tokenizer_config, unread_flags
from megazero.config.values import NON_NEGATIVE, decimal

_PATHS = ("data", "data_path", "train_data_path", "valid_data_path", "test_data_path")
_SOURCES = ("mock_data", *_PATHS)
_TOKENIZER_FLAGS = ("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file")


def resolve_data(settings: Settings) -> DataConfig:
    source = settings.one_of("mock_data", "dataset", "data", "data_path", "train_data_path")
    if "dataset" in settings.objects:
        for name in filter(settings.given, _SOURCES):
            if settings[name]:
                settings.fail(f"{dashed(name)} is given beside pretrain's dataset=; keep one")
        settings.drop(*_SOURCES)
        source = "dataset"
    if reads_chats(settings):
        return _checked(settings, _chats(settings, source))
    for name in ("chat_template", "skip_bad_lines"):
        settings.ignore(name, "without --data or --sft")
    evaluating = settings["skip_train"]
    if source is None and not evaluating:
        settings.lack("--data-path, --train-data-path, --dataset or --mock-data is required")
    source = source or "valid_data_path"
    if source in ("mock_data", "dataset", "data_path"):
        for name in ("valid_data_path", "test_data_path"):
            settings.one_of(source, name)
    if source != "data_path":
        _split(settings)  # A wrong one is refused now, not when real data comes.
        settings.ignore_changed("split", f"beside {dashed(source)}")
    settings.require("seq_length")
    data = settings.build(
        DataConfig,
        seq_length=settings["seq_length"],
        blend=_blend(settings, "data_path"),
        split=_split(settings),
        train_blend=None if evaluating else _blend(settings, "train_data_path"),
        valid_blend=_blend(settings, "valid_data_path"),
        test_blend=_blend(settings, "test_data_path"),
        custom=source == "dataset",
    )
    return _checked(settings, data)


def reads_chats(settings: Settings) -> bool:
    return bool(settings["data"] or settings["sft"])


def _chats(settings: Settings, source: str | None) -> DataConfig:
    if source in ("mock_data", "dataset"):
        settings.fail(f"--sft reads files of chats, and not {dashed(source)}; give --data-path")
    if source is None and not settings["skip_train"]:
        settings.lack("--sft needs --data-path or --train-data-path")
    files: dict[str | None, tuple[str, ...]] = {None: ()}
    for name in _PATHS:
        blend = _blend(settings, name) or Blend(())
        if blend.weights and len(blend.prefixes) > 1:
            settings.fail(
                f"{dashed(name)} has weights, but each chat is read once an epoch; leave them out"
            )
        files[name] = blend.prefixes
    valid, test = files["valid_data_path"], files["test_data_path"]
    split = _split(settings)
    if valid or test or source == "train_data_path":
        settings.ignore_changed("split", "beside data paths for each split")
        split = 1.0, 0.0, 0.0
    settings.ignore("eod_mask_loss", "on chats, whose answers alone have a loss")
    settings.require("seq_length")
    options = settings["chat_template"], settings["skip_bad_lines"], settings["sft"]
    return settings.build(
        DataConfig,
        seq_length=settings["seq_length"],
        split=split,
        reset_position_ids=True,
        reset_attention_mask=True,
        chats=ChatConfig(files[source], valid, test, *options),
    )


def _checked(settings: Settings, data: DataConfig) -> DataConfig:
    """Against the flags that ask for validation."""
    cut = data.blend or data.chats
    lacking = "a validation share in --split" if cut else "--valid-data-path"
    if settings["skip_train"]:
        if not data.validates:
            settings.lack(f"there is nothing to evaluate without {lacking}")
        return data
    for name in ("eval_interval", "multiple_validation_sets", "full_validation"):
        if settings[name] and not data.validates:
            settings.notices.append(f"{dashed(name)} has no effect without {lacking}")
        elif settings[name] and not (settings["eval_iters"] or settings["full_validation"]):
            settings.notices.append(f"{dashed(name)} has no effect with --eval-iters 0")
    return data


def _blend(settings: Settings, name: str) -> Blend | None:
    words = settings[name]
    if words is None:
        return None
    pairs = [word.split(maxsplit=1) for word in words]  # A list with a dataset on each line.
    if len(pairs) > 1 and all(len(pair) == 2 and _is_number(pair[0]) for pair in pairs):
        words = [word for pair in pairs for word in pair]
    if len(words) == 1 or not any(map(_is_number, words)):
        return Blend(tuple(words))
    if len(words) % 2 or not all(map(_is_number, words[::2])):
        settings.fail(
            f"{dashed(name)} needs a weight before every prefix or before none, "
            f"not {' '.join(words)[:200]!r}"
        )
    weights = tuple(map(float, words[::2]))
    if min(weights) < 0 or not 0 < sum(weights) < float("inf"):
        settings.fail(f"{dashed(name)} needs weights of at least 0, and one above 0")
    return Blend(tuple(words[1::2]), weights)


def _is_number(word: str) -> bool:
    try:
        decimal(word)
    except ValueError:
        return False
    return True


def _split(settings: Settings) -> tuple[float, float, float]:
    stated = " ".join(settings["split"])
    try:
        # Launch scripts deliver it with its quotes still on.
        shares = [NON_NEGATIVE.read(word) for word in re.findall(r"[^\s,/:;%'\"\[\]]+", stated)]
    except ValueError:
        shares = []
    if not 1 <= len(shares) <= 3 or not shares[0]:
        settings.fail(
            "--split must be one to three shares for training (above 0), validation and test, "
            f"such as 98,2,0, not {stated!r}"
        )
    train, valid, test = (*shares, 0.0, 0.0)[:3]
    return train, valid, test


def resolve_tokenizer(settings: Settings, model: ModelConfig) -> TokenizerConfig:
    kind, source = settings["tokenizer_type"] or "GPT2BPETokenizer", settings["tokenizer_model"]
    if not any(settings[name] for name in _TOKENIZER_FLAGS):
        imported = settings["init_from_hf"] or settings["hf_config"]
        custom = settings["dataset"] or "dataset" in settings.objects
        if custom and imported and Path(imported).is_dir():  # Such a dataset may need none.
            imported = imported if Path(imported, "tokenizer.json").is_file() else None
        if settings["mock_data"] or (custom and not imported):
            kind, data = "NullTokenizer", "--dataset" if custom else "--mock-data"
            if not model.vocab_size:
                settings.lack(f"{data} needs --vocab-size or a tokenizer")
        elif imported:
            kind, source = "HuggingFaceTokenizer", imported
        else:
            settings.lack(
                "a tokenizer is required: --vocab-file and --merge-file, or --tokenizer-type with "
                "--tokenizer-model, or --tokenizer-type NullTokenizer with --vocab-size"
            )
    tokenizer = tokenizer_config(
        kind,
        model=source,
        vocab_file=settings["vocab_file"],
        merge_file=settings["merge_file"],
        vocab_size=model.vocab_size or None,
    )
    if reads_chats(settings) and tokenizer.kind != "huggingface":
        settings.fail(
            f"chats need a Hugging Face tokenizer, and not {kind}; `megazero export` makes one of "
            "a checkpoint's, for --init-from-hf"
        )
    for name in unread_flags(tokenizer):
        settings.ignore(name, f"with --tokenizer-type {kind}")
    return tokenizer
