from tests.finetune.conftest import shelf  # noqa: F401
