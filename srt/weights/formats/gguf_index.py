"""Where a GGUF model's tensors lie. A header is long, so it is parsed only once."""

from pathlib import Path

import msgspec

from srt.errors import LaunchError
from srt.weights.formats.stored import StoredTensor

INDEX_FILE = "gguf-index.json"
TOKENIZER_REFUSAL_FILE = "no-tokenizer.txt"  # why the index has no tokenizer beside it
NAMES_FILE = "names.txt"  # what the file calls the model, a name on each line
ROPE_DIVISORS = "rope_freqs.weight"  # a setting that is stored as a tensor, and not indexed


def read_index(folder: Path) -> dict[str, StoredTensor] | None:
    """By the file's names. None unless the folder stands for a GGUF model."""
    if not (path := folder / INDEX_FILE).exists():
        return None
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, StoredTensor])
    except (OSError, msgspec.DecodeError) as error:
        raise LaunchError(f"Cannot read {path}: {error}. Delete {folder}.") from error
