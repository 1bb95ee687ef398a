"""Which published model a checkpoint is, in whatever format or precision.

A fine-tune names its parent in the same places as a copy does, so a name counts only where it
stands for the model itself.
"""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import yaml

from srt.errors import LaunchError
from srt.models.config import ModelConfig
from srt.utils.text_files import read_pieces
from srt.weights.formats.gguf_index import NAMES_FILE
from srt.weights.hub import weight_files

# What quantizers add to a model's name.
_FORMAT_WORDS = re.compile(
    r"(-(gguf|awq|gptq|autoround|quantized|dynamic|block|sym|i1|imatrix|(mx|nv|b)?fp?(4|8|16|32)"
    r"|int[2-8]|[2-8]-?bits?|w[48](a(8|16))?|g(32|64|128)|i?q[1-8](-(0|1|k|s|m|l|xs|xl|nl))*))*"
)
_IN_HUB_CACHE = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/.*")
_FRONT_MATTER = re.compile(r"\s*---\s(.*?)[\r\n]---", re.DOTALL)
_FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
# By `norm_fingerprint`, the targets of the shipped heads.
KNOWN_NORMS = {
    "b1c3b88d13d30d19": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "4e7d9e31d02b3c5c": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}


class Lineage:
    def __init__(self, model: ModelConfig) -> None:
        names = [*_repository(model), *_names_in_gguf(model), *_quantized_from(model)]
        # Where the weights are as they were published, `ModelConfig.fingerprint` is surer.
        if model.quantized and (name := KNOWN_NORMS.get(norm_fingerprint(model) or "")):
            names.append(name)
        self._names = [*map(_normalized, names)]

    def is_copy_of(self, hub_name: str) -> bool:
        """Whoever holds the copy. Some put the model's owner before its name."""
        owner, _, name = hub_name.rpartition("/")
        start = rf"({re.escape(_normalized(owner))}-)?{re.escape(_normalized(name))}"
        return any(re.fullmatch(start + _FORMAT_WORDS.pattern, it) for it in self._names)


def norm_fingerprint(model: ModelConfig) -> str | None:
    """Of the final norm's weights, which quantizers leave as they are."""
    with suppress(LaunchError, OSError):
        if (stored := model.index.holder(model.final_norm)) and stored.type in _FLOATS:
            values = np.fromfile(
                stored.file, _FLOATS[stored.type], model.hidden_size, offset=stored.offset
            )
            if stored.type != "BF16":
                values = (values.astype("<f4").view("<u4") >> 16).astype("<u2")
            return hashlib.sha256(values.tobytes()).hexdigest()[:16]
    return None


def _normalized(name: str) -> str:
    """GGUF's converter writes spaces for hyphens. A dot stays only inside a number."""
    last = name.rstrip("/").rpartition("/")[2].lower()
    return re.sub(r"[ _]|(?<!\d)\.|\.(?!\d)", "-", last)


def _repository(model: ModelConfig) -> list[str]:
    """The one that its weights came from. A local folder's name is no evidence."""
    if cached := _IN_HUB_CACHE.fullmatch(str(weight_files(Path(model.folder))[0].absolute())):
        return [cached[2]]
    return [] if Path(model.name).expanduser().exists() else [model.name]


def _names_in_gguf(model: ModelConfig) -> list[str]:
    with suppress(OSError):
        return Path(model.folder, NAMES_FILE).read_bytes().decode(errors="replace").splitlines()
    return []


def _quantized_from(model: ModelConfig) -> list[str]:
    """By its model card."""
    with suppress(LaunchError, ValueError, RecursionError, yaml.YAMLError):
        header = _FRONT_MATTER.match("".join(read_pieces(Path(model.folder, "README.md"))))
        if header and isinstance(card := yaml.safe_load(header[1]), dict):
            base = card.get("base_model")
            bases = base if isinstance(base, list) else [base]
            if card.get("base_model_relation") == "quantized" and len(bases) == 1:
                return [str(bases[0])]
    return []
