"""Megatron's tokenizer flags, read into a `TokenizerConfig`."""

from megazero.config.data import TokenizerConfig
from megazero.errors import UsageError

TOKENIZER_TYPES = (
    "GPT2BPETokenizer",
    "SentencePieceTokenizer",
    "GPTSentencePieceTokenizer",
    "Llama2Tokenizer",
    "HuggingFaceTokenizer",
    "HFTokenizer",
    "SFTTokenizer",
    "NullTokenizer",
)


def tokenizer_config(
    tokenizer_type: str,
    *,
    model: str | None = None,
    vocab_file: str | None = None,
    merge_file: str | None = None,
    vocab_size: int | None = None,
) -> TokenizerConfig:
    """Take the flags that the type needs. Launch scripts often pass the others too."""
    if tokenizer_type not in TOKENIZER_TYPES:
        raise UsageError(
            f"--tokenizer-type {tokenizer_type} is not supported; use {', '.join(TOKENIZER_TYPES)}"
        )
    needs = f"--tokenizer-type {tokenizer_type} needs"
    if tokenizer_type == "NullTokenizer":
        if vocab_size is None or vocab_size < 1:
            raise UsageError(f"{needs} a --vocab-size of 1 or more")
        return TokenizerConfig("null", vocab_size=vocab_size)
    if tokenizer_type == "GPT2BPETokenizer":
        if not vocab_file or not merge_file:
            raise UsageError(f"{needs} --vocab-file and --merge-file")
        return TokenizerConfig("gpt2-bpe", vocab_file=vocab_file, merge_file=merge_file)
    if not model:
        raise UsageError(f"{needs} --tokenizer-model")
    if tokenizer_type in ("HuggingFaceTokenizer", "HFTokenizer", "SFTTokenizer"):
        return TokenizerConfig("huggingface", model=model)
    return TokenizerConfig("sentencepiece", model=model)


def unread_flags(tokenizer: TokenizerConfig) -> list[str]:
    """The names of the file flags that this kind of tokenizer has no use for."""
    files = {
        "tokenizer_model": tokenizer.model,
        "vocab_file": tokenizer.vocab_file,
        "merge_file": tokenizer.merge_file,
    }
    return [name for name, file in files.items() if file is None]
