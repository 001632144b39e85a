import pytest

from tests.finetune.support import CHATS, save_model, write_chats


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    """For this process. Ranks get theirs from `support.RUN`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    """A tiny chat model of each style, and chats.jsonl."""
    folder = tmp_path_factory.mktemp("shelf")
    for style in ("llama", "gpt2", "gemma2"):
        save_model(style, folder / style)
    write_chats(folder / "chats.jsonl", CHATS)
    return folder
