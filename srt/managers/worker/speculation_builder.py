"""Puts the drafters side by side, in a fixed tree or under the planner."""

import logging
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from time import perf_counter

import torch

from srt.args.server_args import ServerArgs
from srt.managers.worker.draft_builder import Draft
from srt.managers.worker.headroom import StepSize
from srt.model_executor.runner import ModelRunner
from srt.models.weight_cache.entry import source_stamp
from srt.speculative.adaptive_tree import AdaptiveTree
from srt.speculative.drafters import DRAFTERS
from srt.speculative.drafters.grammar import GrammarDrafter
from srt.speculative.planner.cache import PlannerCache, planner_folder
from srt.speculative.planner.constants import MAX_DRAFTS
from srt.speculative.planner.cost import CostModel
from srt.speculative.planner.measure import measure
from srt.speculative.speculation import FixedTree, NoSpeculation, Speculation
from srt.speculative.tree import TreeShape
from srt.utils.resources import cpu_name

logger = logging.getLogger(__name__)

# These change what a pass costs, or how often a draft is right.
_PLANNED_FIELDS = (
    "quantization",
    "tp_size",
    "nnodes",
    "pytorch_prefill",
    "disable_cuda_graph",
    "speculative_ngram_min_match",
    "speculative_ngram_max_match",
)


def speculation_factory(
    args: ServerArgs, target: ModelRunner, draft: Draft | None, limit: StepSize | None
) -> Callable[[], Speculation]:
    """With no speculation it runs no pass, which only rank 0 may. No pass is above `limit`."""
    device, clock = target.device, perf_counter
    if (algorithm := args.speculative_algorithm) is None:
        return lambda: NoSpeculation(device)
    nodes = args.speculative_num_draft_tokens
    shape = TreeShape(
        args.speculative_num_steps or MAX_DRAFTS,
        args.speculative_eagle_topk or MAX_DRAFTS,
        nodes or 1 + MAX_DRAFTS,
    )
    if draft and nodes:
        logger.info(
            "Speculation: %s with %s, in every round %d steps, topk %d and %d nodes",
            *(algorithm, draft.name, *shape),
        )
        return lambda: FixedTree(
            [draft.new_drafter(None), GrammarDrafter(args, target)], None, device, clock, shape
        )
    logger.info(
        "Speculation: %s%s, %s",
        *(algorithm, f" with {draft.name} and n-grams" if draft else ""),
        f"with up to {nodes} nodes in every round"
        if nodes
        else "in a tree that is planned for each round, and is empty when nothing would pay",
    )
    cache = None if nodes else _planner_cache(args, target, draft)
    # Timed afresh even so, or a launch on a busy machine would mislead all later ones.
    own = measure(target, limit.outputs) if limit else measure(target)
    measured = own, measure(draft.runner) if draft else None

    def new_speculation() -> Speculation:
        costs = CostModel(*measured)
        drafters = [draft.new_drafter(costs)] if draft else []
        drafters.append(resolve_name(DRAFTERS["NGRAM" if draft else algorithm])(args, target))
        if nodes:
            return FixedTree(drafters, costs, device, clock, shape)
        return AdaptiveTree(drafters, costs, device, clock, shape, cache)

    return new_speculation


def _planner_cache(
    args: ServerArgs, target: ModelRunner, draft: Draft | None
) -> PlannerCache | None:
    if not (folder := planner_folder()):
        return None
    models = [target.config, draft.source.model] if draft else [target.config]
    files = (draft.source.head_folder, draft.source.token_map) if draft else ()
    paths = [Path(it).resolve() for it in (*(model.folder for model in models), *files) if it]
    device, ops = target.device, target.ops
    card = torch.get_device_module(device.torch).get_device_name() if device.is_gpu else None
    identity = (
        [*map(bytes, paths)],
        draft and (draft.source.head_kind, draft.quantization),
        [getattr(args, field) for field in _PLANNED_FIELDS],
        (type(ops).__name__, ops.packing_variant, str(ops.dtype), str(ops.kv_dtype)),
        (cpu_name(), device.threads, card),
    )
    return PlannerCache(folder, identity, source_stamp(models, paths))
