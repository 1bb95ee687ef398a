"""Finds a head for a target: one that the user trained, its own, a shipped or a published one."""

import logging
import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from srt.errors import LaunchError
from srt.models.config import ModelConfig
from srt.models.heads.folder import read_settings
from srt.models.heads.formats.graft import untrainable_family
from srt.models.heads.formats.mtp import MtpConfig, why_no_head
from srt.models.lineage import Lineage
from srt.utils.files import write_atomically
from srt.weights.hub import fetch_head
from srt.weights.settings_files import Settings

logger = logging.getLogger(__name__)

SHIPPED_HEADS = Path(__file__).parents[2] / "heads"

# Hub names, the target's in lower case. From SafeAILab/EAGLE, speculators and vLLM's recipes.
PUBLISHED_HEADS = {
    "meta-llama/meta-llama-3-8b-instruct": "yuhuili/EAGLE-LLaMA3-Instruct-8B",
    "meta-llama/meta-llama-3-70b-instruct": "yuhuili/EAGLE-LLaMA3-Instruct-70B",
    "meta-llama/llama-3.1-8b-instruct": "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B",
    "meta-llama/meta-llama-3.1-8b-instruct": "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B",
    "meta-llama/llama-3.3-70b-instruct": "yuhuili/EAGLE3-LLaMA3.3-Instruct-70B",
    "deepseek-ai/deepseek-r1-distill-llama-8b": "yuhuili/EAGLE3-DeepSeek-R1-Distill-LLaMA-8B",
    "qwen/qwen3-1.7b": "AngelSlim/Qwen3-1.7B_eagle3",
    "qwen/qwen3-4b": "AngelSlim/Qwen3-4B_eagle3",
    "qwen/qwen3-8b": "RedHatAI/Qwen3-8B-speculator.eagle3",
    "qwen/qwen3-14b": "RedHatAI/Qwen3-14B-speculator.eagle3",
    "qwen/qwen3-32b": "RedHatAI/Qwen3-32B-speculator.eagle3",
    "openai/gpt-oss-20b": "RedHatAI/gpt-oss-20b-speculator.eagle3",
    "openai/gpt-oss-120b": "nvidia/gpt-oss-120b-Eagle3-v3",
}
BLOCK_DRAFTERS = {
    "meta-llama/llama-3.1-8b-instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
    "meta-llama/meta-llama-3.1-8b-instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
    "qwen/qwen3-4b": "z-lab/Qwen3-4B-DFlash-b16",
    "qwen/qwen3-8b": "z-lab/Qwen3-8B-DFlash-b16",
    "qwen/qwen3-coder-30b-a3b-instruct": "z-lab/Qwen3-Coder-30B-A3B-DFlash",
    **{
        f"qwen/qwen3.5-{size.lower()}": f"z-lab/Qwen3.5-{size}-DFlash"
        for size in ("4B", "9B", "27B", "35B-A3B", "122B-A10B")
    },
    "qwen/qwen3.8-27b": "z-lab/Qwen3.8-27B-DFlash2",
    "openai/gpt-oss-20b": "z-lab/gpt-oss-20b-DFlash",
    "openai/gpt-oss-120b": "z-lab/gpt-oss-120b-DFlash",
}
ASSISTANTS = {
    f"google/gemma-4-{size.lower()}-it": f"google/gemma-4-{size}-it-assistant"
    for size in ("E2B", "E4B", "12B", "26B-A4B", "31B")
}


@dataclass(frozen=True)
class KnownHead:
    # The user trained the first two.
    origin: Literal["new", "earlier", "built-in", "assistant", "shipped", "published", "small"]
    name: str  # as --speculative-draft-model-path takes it
    folder: str | None = None  # if the name is not its folder's

    def fetch(self) -> Path:
        if self.origin in ("assistant", "published"):
            return fetch_head(self.name)
        return Path(self.folder or self.name)


def data_folder() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "alula"


def remember_head(target: ModelConfig, folder: Path) -> bool:
    """Make `folder` the head that `target` gets when none is named. False if that fails."""
    note = _note_for(target)
    try:
        note.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(note, os.fsencode(folder.resolve()))
    except (OSError, LaunchError) as error:
        logger.warning("The server will need this head's path, which cannot be noted: %s", error)
        return False
    return True


def forget_head(target: ModelConfig) -> None:
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            _note_for(target).unlink()
    except OSError as error:
        logger.warning("The default head cannot be changed: %s", error)


def trained_head(target: ModelConfig) -> KnownHead | None:
    """The one that `remember_head` noted."""
    try:
        folder = Path(os.fsdecode(_note_for(target).read_bytes()).replace("\0", ""))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        logger.warning("The note of a head that you trained cannot be read: %s", error)
        return None
    if _was_trained_for(folder, target):
        return KnownHead("earlier", str(folder.resolve()))
    logger.warning("The head that you trained for this model is no longer in %s", folder)
    return None


def stock_heads(target: ModelConfig) -> Iterator[KnownHead]:
    """Its own MTP head or its assistant, then shipped ones, then published ones."""
    if not why_no_head(target):
        yield KnownHead("built-in", target.name, target.folder)
    is_copy_of = Lineage(target).is_copy_of
    yield from (KnownHead("assistant", it) for name, it in ASSISTANTS.items() if is_copy_of(name))
    for config in sorted(SHIPPED_HEADS.glob("*/config.json")):
        name = _named_target(config.parent).get("name")
        if _was_trained_for(config.parent, target) or (name and is_copy_of(name)):
            yield KnownHead("shipped", str(config.parent))
    for table in (PUBLISHED_HEADS, BLOCK_DRAFTERS):
        names = dict.fromkeys(it for name, it in table.items() if is_copy_of(name))
        yield from (KnownHead("published", name) for name in names)


def stock_head(target: ModelConfig) -> KnownHead | None:
    return next(stock_heads(target), None)


def choose_block_drafter(target: ModelConfig) -> Path:
    for head in stock_heads(target):
        if head.name in BLOCK_DRAFTERS.values():
            logger.info("Using the published drafter %s", head.name)
            return head.fetch()
    raise LaunchError(
        f"No DFlash drafter is known for {target.name}. Give --speculative-draft-model-path."
    )


def choose_head(target: ModelConfig, wants_mtp: bool = False) -> Path:
    head = trained_head(target)
    if head and (not wants_mtp or MtpConfig.wrote(read_settings(head.fetch()))):
        note = _note_for(target)
        logger.info("Using the head that you trained, %s. Delete %s to forget it", head.name, note)
        return head.fetch()
    head = stock_head(target)
    if head and (head.origin in ("built-in", "assistant") or not wants_mtp):
        shown = head.name.removeprefix(f"{SHIPPED_HEADS}/")
        logger.info("Using the %s head %s", head.origin, shown)
        return head.fetch()
    if head:
        raise LaunchError(
            f"{why_no_head(target)} --speculative-algorithm EAGLE uses its {head.origin} head."
        )
    problem = f"No head is known for {target.name}. Any"
    if wants_mtp or target.mtp_layers:
        problem = f"{why_no_head(target)} Otherwise any"
    graft = "    (with a small model, --kind graft --sibling SMALL_MODEL does better)\n"
    raise LaunchError(
        f"{problem} one of these will do:\n"
        f"  - train one, then launch again: alula train --model-path {shlex.quote(target.name)} "
        "--kind eagle3 --minutes 60\n"
        f"{'' if untrainable_family(target) else graft}"
        "  - name a published EAGLE or EAGLE-3 head: --speculative-draft-model-path HEAD\n"
        "  - draft with a small model as it is: --speculative-algorithm STANDALONE "
        "--speculative-draft-model-path SMALL_MODEL"
    )


def _note_for(target: ModelConfig) -> Path:
    return data_folder() / "default-heads" / target.fingerprint


def _named_target(folder: Path) -> Settings:
    try:
        settings = read_settings(folder)
    except LaunchError:
        return {}
    own = settings.get("alula", settings)
    return named if isinstance(own, dict) and isinstance(named := own.get("target"), dict) else {}


def _was_trained_for(folder: Path, target: ModelConfig) -> bool:
    named = _named_target(folder)
    return target.name == named.get("name") or target.fingerprint == named.get("fingerprint")
