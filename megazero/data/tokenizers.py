"""One interface over the tokenizer libraries."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import sentencepiece
import tokenizers

from megazero.config.data import TokenizerConfig
from megazero.config.hub import download_files
from megazero.errors import UsageError

_GPT2_END = "<|endoftext|>"
# Tried in this order when no file beside a tokenizer.json says which token ends a document.
_USUAL_ENDS = (_GPT2_END, "<|end_of_text|>", "</s>", "<eos>", "[EOS]")
_HUGGING_FACE_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
CHAT_TEMPLATE = "chat_template.jinja"
# A noncharacter. Inside a special token's text, it has `encode_rendered` read that as plain text.
TEXT_MARK = "\ufdd0"


class Tokenizer(Protocol):
    vocab_size: int
    eod: int | None

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def save(self, folder: Path) -> TokenizerConfig:
        """Write self-contained files. The paths in the result are relative to `folder`."""


def load_tokenizer(config: TokenizerConfig, folder: Path | None = None) -> Tokenizer:
    """`folder` is where a config that `Tokenizer.save` returned has its files."""

    def located(name: str | None) -> Path:
        assert name is not None, config
        return (folder or Path()) / Path(name).expanduser()

    if config.kind == "null":
        assert config.vocab_size is not None
        return _Null(config.vocab_size)
    if config.kind == "sentencepiece":
        return _SentencePiece(located(config.model))
    if config.kind == "gpt2-bpe":
        return _Gpt2(located(config.vocab_file), located(config.merge_file))
    return HuggingFaceTokenizer(_find_tokenizer_json(located(config.model), str(config.model)))


class _Null:
    """Text is token ids with spaces between them. The last id ends a document."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.eod: int | None = vocab_size - 1

    def encode(self, text: str) -> list[int]:
        words = text.split()
        for word in words:
            if not word.isdecimal() or len(word) > 20:
                raise UsageError(f"NullTokenizer reads token ids, and {word[:40]!r} is not one")
        ids = [int(word) for word in words]
        if ids and max(ids) >= self.vocab_size:
            raise UsageError(f"token {max(ids)} is beyond --vocab-size {self.vocab_size}")
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))

    def save(self, folder: Path) -> TokenizerConfig:
        return TokenizerConfig("null", vocab_size=self.vocab_size)


class _SentencePiece:
    def __init__(self, path: Path) -> None:
        with _reading(path, "a SentencePiece model (--tokenizer-model)"):
            self._model = path.read_bytes()
            self._processor = sentencepiece.SentencePieceProcessor()
            self._processor.LoadFromSerializedProto(self._model)
        self.vocab_size: int = self._processor.vocab_size()
        self.eod: int | None = self._processor.eos_id() if self._processor.eos_id() >= 0 else None

    def encode(self, text: str) -> list[int]:
        return self._processor.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode([int(token) for token in ids])

    def save(self, folder: Path) -> TokenizerConfig:
        _write(folder, {"tokenizer.model": self._model})
        return TokenizerConfig("sentencepiece", model="tokenizer.model")


class _Backed:
    """What the two kinds that run on the `tokenizers` library share."""

    def __init__(self, backend: Any, end: str | None) -> None:
        # Published files may ask for both, which would cut or pad every document.
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self.vocab_size: int = max(backend.get_vocab().values(), default=-1) + 1
        self.eod: int | None = None if end is None else backend.token_to_id(end)

    def encode(self, text: str) -> list[int]:
        return self._backend.encode_batch_fast([text])[0].ids  # Unlike `encode`, keeps no offsets.

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode([int(token) for token in ids], skip_special_tokens=False)


class _Gpt2(_Backed):
    def __init__(self, vocab: Path, merges: Path) -> None:
        with _reading(vocab, "a GPT-2 vocabulary (--vocab-file)"):
            vocab_text = vocab.read_text("utf-8-sig")
            ids = dict(json.loads(vocab_text))
        with _reading(merges, f"the merges of {vocab} (--merge-file)"):
            merges_text = merges.read_text("utf-8-sig")
            lines = [line.split() for line in merges_text.split("\n") if line[:8] != "#version"]
            pairs = [(left, right) for left, right in filter(None, lines)]
            backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, pairs))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        if _GPT2_END in ids:
            backend.add_special_tokens([_GPT2_END])
        super().__init__(backend, _GPT2_END)
        self._files = {"vocab.json": vocab_text.encode(), "merges.txt": merges_text.encode()}

    def save(self, folder: Path) -> TokenizerConfig:
        _write(folder, self._files)
        return TokenizerConfig("gpt2-bpe", vocab_file="vocab.json", merge_file="merges.txt")


class HuggingFaceTokenizer(_Backed):
    def __init__(self, path: Path) -> None:
        with _reading(path, "a Hugging Face tokenizer.json (--tokenizer-model)"):
            text = path.read_text("utf-8-sig")
            backend = tokenizers.Tokenizer.from_str(text)
        settings: dict[str, Any] = {}
        for name in _HUGGING_FACE_SETTINGS:
            settings = _json_beside(path, name) | settings
        end = _end_token(backend, settings, _json_beside(path, "config.json"))
        super().__init__(backend, end)
        self._settings: dict[str, Any] = settings | {"eos_token": end}
        saved = json.dumps(self._settings, indent=2)
        self._files = {"tokenizer.json": text.encode(), "tokenizer_config.json": saved.encode()}
        if (template := path.with_name(CHAT_TEMPLATE)).is_file():
            with _reading(template, "a chat template"):
                self._files[CHAT_TEMPLATE] = template.read_bytes()

    def save(self, folder: Path) -> TokenizerConfig:
        _write(folder, self._files)
        return TokenizerConfig("huggingface", model="tokenizer.json")

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join(x for _, x in sorted(self._files.items()))).hexdigest()

    @property
    def chat_templates(self) -> dict[str, str]:
        """By name. Most tokenizers have one, "default"."""
        stated = self._settings.get("chat_template") or []
        if CHAT_TEMPLATE in self._files:
            stated = self._files[CHAT_TEMPLATE].decode("utf-8-sig", "replace")
        if isinstance(stated, str):
            return {"default": stated}
        return {entry["name"]: entry["template"] for entry in stated}

    def replace_chat_template(self, text: str) -> None:
        self._settings.pop("chat_template", None)
        self._files["tokenizer_config.json"] = json.dumps(self._settings, indent=2).encode()
        self._files[CHAT_TEMPLATE] = text.encode()

    def follow_transformers(self) -> None:
        """Make the two changes to tokenizer.json that transformers makes as it loads one.

        They decide the tokens around a chat's special ones. The saved files then have them too.
        """
        backend, settings, before = self._backend, self._settings, self._backend.to_str()
        steps = (json.loads(before)["normalizer"] or {}).get("normalizers", ())
        llama = str(settings.get("tokenizer_class")).startswith("LlamaTokenizer")
        if llama and any(step["type"] == "Prepend" for step in steps):
            # That would put a space after every special token.
            scheme = "always" if settings.get("legacy") else "first"
            scheme = "never" if settings.get("add_prefix_space") is False else scheme
            backend.normalizer = tokenizers.normalizers.Sequence([])
            backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("\u2581", scheme, False)
        listed = settings.get("added_tokens_decoder") or {}
        for number in sorted(listed, key=int):
            if backend.token_to_id(listed[number]["content"]) is None:
                backend.add_tokens([tokenizers.AddedToken(**listed[number])])
        if (after := backend.to_str()) != before:
            self._files["tokenizer.json"] = after.encode()
            self.vocab_size = max(backend.get_vocab().values()) + 1

    @property
    def named_tokens(self) -> dict[str, str]:
        """Such as bos_token, which a chat template may use."""
        stated = ((name, x) for name, x in self._settings.items() if name.endswith("_token"))
        texts = ((name, x.get("content") if isinstance(x, dict) else x) for name, x in stated)
        return {name: text for name, text in texts if isinstance(text, str)}

    def added_tokens(self, *, special: bool = False) -> dict[str, int]:
        """Those that are found whole in any text; with `special`, only the control tokens."""
        added = self._chat_backend.get_added_tokens_decoder().items()
        return {token.content: number for number, token in added if token.special or not special}

    def encode_rendered(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Ids and offsets for a chat template's text. No special token is added."""
        encoding = self._chat_backend.encode(text)
        return encoding.ids, encoding.offsets

    @cached_property
    def _chat_backend(self) -> Any:
        described = json.loads(self._backend.to_str())
        described["post_processor"] = None  # It would add a second BOS, and trim offsets.
        # Special tokens are found before the text is normalised, and so the mark hides them.
        for token in described["added_tokens"]:
            token["normalized"] &= not token["special"]
        backend = tokenizers.Tokenizer.from_str(json.dumps(described))
        unmark = tokenizers.normalizers.Replace(TEXT_MARK, "")
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = tokenizers.normalizers.Sequence([unmark, *own])
        # As in transformers, the tokens that the settings name are special ones.
        added = {token["content"] for token in described["added_tokens"]}
        named = (x for x in self.named_tokens.values() if backend.token_to_id(x) is not None)
        backend.add_special_tokens([token for token in named if token not in added])
        return backend


def _end_token(backend: Any, settings: dict[str, Any], model: dict[str, Any]) -> str | None:
    if named := settings.get("eos_token"):
        return named["content"] if isinstance(named, dict) else named
    number = model.get("eos_token_id")
    if isinstance(number, int) and number >= 0 and (token := backend.id_to_token(number)):
        return token
    return next((token for token in _USUAL_ENDS if backend.token_to_id(token) is not None), None)


def _find_tokenizer_json(path: Path, name: str) -> Path:
    if path.is_file():
        return path
    folder = path if path.is_dir() else _download(name)
    if not (folder / "tokenizer.json").is_file():
        raise UsageError(
            f"--tokenizer-model {name} has no tokenizer.json; for a tokenizer.model use "
            "--tokenizer-type SentencePieceTokenizer, and for a vocab.json GPT2BPETokenizer"
        )
    return folder / "tokenizer.json"


def _download(name: str) -> Path:
    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or name.endswith(".json"):
        raise UsageError(f"--tokenizer-model {name} does not exist")
    wanted = ["tokenizer.json", "config.json", CHAT_TEMPLATE, *_HUGGING_FACE_SETTINGS]
    with _reading(name, "a file, a folder or a model on the Hugging Face Hub (--tokenizer-model)"):
        return download_files(name, wanted)


def _json_beside(path: Path, name: str) -> dict[str, Any]:
    sibling = path.with_name(name)
    if not sibling.is_file():
        return {}
    with _reading(sibling, "a JSON object"):
        return dict(json.loads(sibling.read_text("utf-8-sig")))


@contextmanager
def _reading(source: Path | str, kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The Rust library raises nothing more specific.
        reason = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        raise UsageError(f"cannot read {source} as {kind}: {reason}") from error


def _write(folder: Path, files: dict[str, bytes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
