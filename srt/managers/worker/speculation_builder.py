"""Puts the drafters side by side, in a fixed tree or under the planner."""

import logging
from collections.abc import Callable
from pkgutil import resolve_name
from time import perf_counter

from srt.args.server_args import ServerArgs
from srt.managers.worker.draft_builder import Draft
from srt.model_executor.runner import ModelRunner
from srt.speculative.adaptive_tree import AdaptiveTree
from srt.speculative.drafters import DRAFTERS
from srt.speculative.drafters.grammar import GrammarDrafter
from srt.speculative.planner.constants import MAX_DRAFTS
from srt.speculative.planner.cost import CostModel
from srt.speculative.planner.measure import measure
from srt.speculative.speculation import FixedTree, NoSpeculation, Speculation
from srt.speculative.tree import TreeShape

logger = logging.getLogger(__name__)


def speculation_factory(
    args: ServerArgs, target: ModelRunner, draft: Draft | None
) -> Callable[[], Speculation]:
    """With no speculation it runs no pass, which only rank 0 may."""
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
    measured = measure(target), measure(draft.runner) if draft else None

    def new_speculation() -> Speculation:
        costs = CostModel(*measured)
        drafters = [draft.new_drafter(costs)] if draft else []
        drafters.append(resolve_name(DRAFTERS["NGRAM" if draft else algorithm])(args, target))
        return (FixedTree if nodes else AdaptiveTree)(drafters, costs, device, clock, shape)

    return new_speculation
