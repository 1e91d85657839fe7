import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.vllm.server import MODEL


@pytest.fixture(scope="session")
def tokenizer():
    """SmolLM3's own, to count tokens by other means than ours."""
    try:
        return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    except OSError as error:
        pytest.skip(f"the tokenizer of {MODEL} cannot be downloaded: {error}")
