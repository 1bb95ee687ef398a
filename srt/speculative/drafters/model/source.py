"""Decides which files the drafter is made from, and checks that they fit the target."""

import logging
from contextlib import closing
from pathlib import Path

import msgspec

from srt.args.server_args import AUTO, ServerArgs
from srt.errors import LaunchError
from srt.models.config import ModelConfig, load_model_config
from srt.models.heads.catalog import choose_block_drafter, choose_head
from srt.models.heads.configs import HeadConfig, TrainedFor
from srt.models.heads.folder import is_head, read_head_config
from srt.models.heads.formats import HEAD_FORMATS
from srt.models.heads.formats.graft import GraftConfig
from srt.models.heads.formats.mtp import why_no_head
from srt.models.heads.learning_folder import LearningFolder
from srt.models.lineage import Lineage
from srt.speculative.drafters import DRAFTERS
from srt.speculative.drafters.translation.pool import pool_slots
from srt.weights.hub import fetch_file, fetch_head

logger = logging.getLogger(__name__)


class DraftSource(msgspec.Struct, frozen=True):
    model: ModelConfig  # a STANDALONE draft, a graft's sibling, or another head's own layers
    head_folder: str = ""  # none for a graft that has yet to learn
    # A head's config crosses to the worker under its format's name, so no union has to list it.
    head_kind: str | None = None
    head_fields: bytes = b""
    token_map: str | None = None  # a file
    is_foreign: bool = False  # it has another tokenizer than the target, and a KV pool of its own

    @property
    def head(self) -> HeadConfig | None:
        if self.head_kind is None:
            return None
        return msgspec.json.decode(self.head_fields, type=HEAD_FORMATS[self.head_kind])

    def own_slots(self, args: ServerArgs) -> int:
        """The size of its KV pool, or 0 if its KV is at the target's slots."""
        return pool_slots(self.model, args.max_total_tokens) if self.is_foreign else 0


def find_draft(args: ServerArgs, target: ModelConfig) -> DraftSource | None:
    """`auto` has none until `next_choice` has put an algorithm in its place."""
    if args.speculative_algorithm is None and not why_no_head(target):
        logger.info("This model has a draft head. --speculative-algorithm EAGLE would use it")
    if args.speculative_algorithm in (None, AUTO, *DRAFTERS):
        return None
    standalone = args.speculative_algorithm == "STANDALONE"
    if folder := learned_folder(args, target):
        logger.info("Going on from the head that was learned in %s", folder)
        source = _head(args, target, folder)
    elif standalone:
        source = _standalone(args, target)
    else:
        source = _head(args, target, _head_folder(args, target))
    head = source.head
    if (head is None or head.has_own_tokenizer) and not same_tokenizer(target, source.model):
        source = msgspec.structs.replace(source, is_foreign=True)
    if args.speculative_token_map is None:
        return source
    if head is None or not head.takes_token_map:
        raise LaunchError(
            "--speculative-token-map is for EAGLE-1, EAGLE-2 and MTP heads. Other drafts have "
            "their own vocabulary."
        )
    return msgspec.structs.replace(source, token_map=str(fetch_file(args.speculative_token_map)))


def _standalone(args: ServerArgs, target: ModelConfig) -> DraftSource:
    path, revision = args.speculative_draft_model_path, args.speculative_draft_model_revision
    if path is None:
        raise LaunchError("STANDALONE needs --speculative-draft-model-path: a small model.")
    if is_head(fetch_head(path, revision)):
        raise LaunchError(f"{path} is a draft head. Use --speculative-algorithm EAGLE with it.")
    model = load_model_config(path, revision)
    if args.speculative_online_learning is None:
        return DraftSource(model)
    head = GraftConfig.untrained(target, model, revision)
    return DraftSource(model, "", head.kind, msgspec.json.encode(head))


def learned_folder(args: ServerArgs, target: ModelConfig) -> Path | None:
    if args.speculative_online_learning is not None:
        # Refused here before anything loads. The worker, which writes there, then holds it.
        path = Path(args.speculative_online_learning).expanduser()
        with closing(LearningFolder(path, TrainedFor.of(target))) as folder:
            if folder.has_head:
                return path
    return None


def _head_folder(args: ServerArgs, target: ModelConfig) -> Path:
    name, revision = args.speculative_draft_model_path, args.speculative_draft_model_revision
    if name is None and args.speculative_algorithm == "DFLASH":
        return choose_block_drafter(target)
    if name is None:
        return choose_head(target, wants_mtp=args.speculative_algorithm == "MTP")
    if name == args.model_path and revision in (None, args.revision):
        return Path(target.folder)
    return fetch_head(name, revision)


def _head(args: ServerArgs, target: ModelConfig, folder: Path) -> DraftSource:
    head, model = read_head_config(folder, target)
    if args.tp_size > 1 and not head.has_kv:
        raise LaunchError(
            f"The {head.kind} in {folder} reads the target's KV, which --tp-size divides among the "
            "ranks. Use an EAGLE-3 head, or --speculative-algorithm NGRAM."
        )
    if args.tp_size > 1 or args.speculative_token_map:  # rank 0 holds only some of its rows
        head = head.with_own_lm_head()
    if head.target and not _is_for(head.target, target):
        logger.warning(
            "The head was trained for other weights (%s). It will guess well only if %s is close "
            "to them",
            head.target.name,
            target.name,
        )
    return DraftSource(model, str(folder), head.kind, msgspec.json.encode(head))


def _is_for(trained_for: TrainedFor, target: ModelConfig) -> bool:
    if trained_for.fingerprint == target.fingerprint:
        return True
    return bool(target.quantized) and Lineage(target).is_copy_of(trained_for.name)


def same_tokenizer(target: ModelConfig, draft: ModelConfig) -> bool:
    """Ids that both know must mean the same. Either side may have extra ids at the end."""
    ours, theirs = _vocabulary(target), _vocabulary(draft)
    if ours is None or theirs is None:
        logger.warning("The draft's tokenizer is unchecked: a model has no tokenizer.json")
        return True
    return all(ours[token_id] == theirs[token_id] for token_id in ours.keys() & theirs.keys())


def has_tokenizer(model: ModelConfig) -> bool:
    return Path(model.folder, "tokenizer.json").exists()


def _vocabulary(model: ModelConfig) -> dict[int, str] | None:
    from tokenizers import Tokenizer

    if not has_tokenizer(model):
        return None
    path = Path(model.folder) / "tokenizer.json"
    try:
        vocabulary = Tokenizer.from_file(str(path)).get_vocab()
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise LaunchError(f"Cannot read {path}: {error}") from error
    return {token_id: token for token, token_id in vocabulary.items()}
