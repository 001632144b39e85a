"""Any of our tokenizers as a tokenizer.json, which gives the very ids that training saw."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from megazero.config.data import TokenizerConfig
from megazero.errors import UsageError

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's stand-in for a space.


def complete_tokenizer(saved: TokenizerConfig, folder: Path, end: int | None) -> str | None:
    """Add what transformers needs to the files that `Tokenizer.save` wrote. May give a notice."""
    if saved.kind == "null":
        return "the run's NullTokenizer has no text, so the folder has no tokenizer"
    if saved.kind == "huggingface":
        backend = tokenizers.Tokenizer.from_file(str(folder / str(saved.model)))
    elif saved.kind == "gpt2-bpe":
        paths = (str(folder / str(name)) for name in (saved.vocab_file, saved.merge_file))
        backend = tokenizers.ByteLevelBPETokenizer(*paths)
        backend.add_special_tokens([] if end is None else [backend.id_to_token(end)])
    elif (backend := _from_sentencepiece(folder / str(saved.model))) is None:
        return f"{saved.model} has no equal in transformers; read it with sentencepiece"
    backend.no_truncation()
    backend.no_padding()
    backend.save(str(folder / "tokenizer.json"))
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_text()) if path.exists() else {}
    settings.pop("auto_map", None)
    settings |= {
        # A model's own class would rebuild the steps that tokenizer.json lays down.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "eos_token": None if end is None else backend.id_to_token(end),
    }
    path.write_text(json.dumps(settings, indent=2) + "\n")
    return None


def _from_sentencepiece(path: Path) -> Any:
    try:
        from sentencepiece import sentencepiece_model_pb2
    except ImportError:
        raise UsageError(
            "exporting a SentencePiece tokenizer needs `pip install protobuf`"
        ) from None
    proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    trainer, text, kinds = proto.trainer_spec, proto.normalizer_spec, proto.SentencePiece
    if (
        trainer.model_type not in (trainer.BPE, trainer.UNIGRAM)
        or trainer.treat_whitespace_as_suffix
    ):
        return None

    def of_kind(*wanted: int) -> list[str]:
        return [piece.piece for piece in proto.pieces if piece.type in wanted]

    scores = {piece.piece: piece.score for piece in proto.pieces}
    symbols = sorted(of_kind(kinds.USER_DEFINED), key=len, reverse=True)
    if trainer.model_type == trainer.UNIGRAM:
        model: Any = models.Unigram(list(scores.items()), trainer.unk_id, trainer.byte_fallback)
    else:
        model = models.BPE(
            {piece: number for number, piece in enumerate(scores)},
            _merges({piece: scores[piece] for piece in of_kind(kinds.NORMAL)}),
            unk_token=proto.pieces[trainer.unk_id].piece,
            fuse_unk=True,
            byte_fallback=trainer.byte_fallback,
            ignore_merges=any(len(symbol) > 1 for symbol in symbols),  # No merge leads to those.
        )
    backend = tokenizers.Tokenizer(model)
    steps: list[Any] = []
    if text.precompiled_charsmap:
        steps.append(normalizers.Precompiled(text.precompiled_charsmap))
    if text.remove_extra_whitespaces:
        steps.append(normalizers.Replace(tokenizers.Regex(r"\A +| +\z|(?<= ) +"), ""))
    if text.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    if symbols:
        pattern = tokenizers.Regex("|".join(map(re.escape, symbols)))
        backend.pre_tokenizer = pre_tokenizers.Split(pattern, "isolated")
    undoing = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*undoing, decoders.Strip(" ", int(text.add_dummy_prefix))])
    backend.add_special_tokens(of_kind(kinds.CONTROL, kinds.UNKNOWN))
    return backend


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the piece with the best score."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
