import pytest

from srt.models.hub import fetch_model
from support.server import SMALL_MODEL


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import AutoTokenizer  # slow to import, and not every file needs it

    return AutoTokenizer.from_pretrained(fetch_model(SMALL_MODEL))
