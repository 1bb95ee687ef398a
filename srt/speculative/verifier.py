"""Accepts drafts: draw the target's token at the root, step to the child that holds it, repeat.

A token is drawn exactly as it would be without a tree, so drafts cannot change the text.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from srt.managers.worker.requests import Job, Request, take_spare_slots
from srt.model_executor.readback import HostCopy
from srt.sampling.history import needs_adjusting
from srt.sampling.params import TokenLogprob
from srt.sampling.sampler import NO_TOKEN, Sampler, is_filtered
from srt.speculative.tree import HostTree, Tree

Draw = Callable[[int, list[int]], int]  # (node, the tokens down to it) to the token that follows


@dataclass(frozen=True)
class Drafts:
    """What the target verifies: of each tree, the root and the first `counts` drafts."""

    tree: Tree
    counts: Sequence[int]
    slots: np.ndarray  # [trees, drafts]

    @classmethod
    def of(cls, tree: Tree, counts: Sequence[int], jobs: Sequence[Job]) -> Self | None:
        """Any leading part of `tree` must be its likeliest."""
        if not any(counts):
            return None
        return cls(tree.leading(1 + max(counts)), counts, take_spare_slots(jobs, max(counts)))


class Verified(NamedTuple):
    """The target's pass over each answering job's root and drafts, which take a row each."""

    sizes: Sequence[int]  # each job's rows
    logits: Tensor  # [rows, vocabulary], valid until the next pass
    # [5, rows]: the fields of a HostTree, and the token that was drawn. Drawing at every node,
    # reached or not, lets the round wait for the device just once.
    nodes: HostCopy


@dataclass(frozen=True)
class Outcome:
    # The accepted drafts, then one more token of the target's.
    token_ids: list[int] = field(default_factory=list)
    tree: HostTree = field(default_factory=HostTree.root)  # as verified
    path: list[int] = field(default_factory=list)  # the accepted drafts' nodes
    logits: Tensor | None = None  # [nodes, vocabulary], valid until the next pass
    first_row: int = 0  # of those, in the round's
    logprobs: list[TokenLogprob] = field(default_factory=list)  # of token_ids, if asked for
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)  # of the job's scored_ids
    is_postponed: bool = False  # its grammar's mask was not ready, so it has no token yet


Outcomes = dict[Job, Outcome]


def walk(
    token_ids: Sequence[int], parents: Sequence[int], depths: Sequence[int], draw: Draw
) -> tuple[list[int], list[int]]:
    """The tokens of one tree's round, and the nodes that hold all but the last of them."""
    # A node was computed at its depth. If that is not below its parent's, a drafter has erred,
    # which must not change the text.
    node_at = {key: node for node, key in enumerate(zip(parents, depths, token_ids, strict=True))}
    tokens: list[int] = []
    path: list[int] = []
    node: int | None = 0
    while node is not None and (token := draw(node, tokens)) != NO_TOKEN:
        tokens.append(token)
        path.append(node)
        node = node_at.get((node, len(tokens), token))
    return tokens, path[1:]


def verify(jobs: Sequence[Job], verified: Verified, sampler: Sampler) -> Outcomes:
    """An outcome with no tokens, unless it is postponed, means unusable logits."""
    if not jobs:
        return {}
    logits, nodes = verified.logits, verified.nodes()
    outcomes, first = {}, 0
    for job, rows in zip(jobs, verified.sizes, strict=True):
        own = slice(first, first := first + rows)
        if (constraint := job.request.constraint) and constraint.allowed() is None:
            outcomes[job] = Outcome(is_postponed=True)
            continue
        token_ids, parents, depths, origins, drawn = nodes[:, own].tolist()
        draw = _drawing_rule(job.request, logits[own], drawn, sampler)
        tokens, path = walk(token_ids, parents, depths, draw)
        tree = HostTree(token_ids, parents, depths, origins, [])
        logprobs = []
        if tokens and (options := job.request.sampling.logprobs):
            logprobs = sampler.logprobs(logits[own][[0, *path]], tokens, options)
        outcomes[job] = Outcome(tokens, tree, path, logits[own], own.start, logprobs)
    return outcomes


def _drawing_rule(request: Request, logits: Tensor, drawn: list[int], sampler: Sampler) -> Draw:
    sampling, constraint = request.sampling, request.constraint
    is_adjusted = needs_adjusting(sampling, request.answer_length)
    if not (is_adjusted or constraint):
        return lambda node, _: drawn[node]
    answer = request.token_ids[request.prompt_length :]
    if constraint is None:
        return lambda node, path: sampler.draw_after(logits[node], sampling, answer + path)

    def draw_allowed(node: int, path: list[int]) -> int:
        token, allowed = drawn[node], constraint.allowed()
        if token == NO_TOKEN or allowed is None or not (choices := np.count_nonzero(allowed)):
            return NO_TOKEN
        if choices == 1:
            token = int(allowed.argmax())
        elif is_adjusted or is_filtered(sampling) or not allowed[token]:
            token = sampler.draw_after(logits[node], sampling, answer + path, allowed)
        if token != NO_TOKEN:
            constraint.advance(token)
        return token

    return draw_allowed
