"""Drafting with no model, from repeats in a request's own text and from token recycling."""

import heapq
from bisect import bisect_right
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from srt.args.server_args import ServerArgs
from srt.managers.worker.requests import Request, Round
from srt.model_executor.readback import HostCopy
from srt.model_executor.runner import ModelRunner
from srt.speculative.drafters.base import HostDrafter, Limits
from srt.speculative.drafters.calibration import Calibration
from srt.speculative.drafters.grammar import GrammarFilter
from srt.speculative.drafters.ngram.recycling import Recycler
from srt.speculative.drafters.ngram.suffixes import SuffixIndex
from srt.speculative.origin import Origin
from srt.speculative.planner.state import State, join_states, part_of
from srt.speculative.tree import Child, HostTree
from srt.speculative.verifier import Outcomes

# A draft's kind is what the suffixes say of it, together with what recycling says.
_LENGTH_BANDS = (1, 2, 3, 4, 6, 10, 16)
_PRIOR_BY_LENGTH = np.array([0.15, 0.33, 0.48, 0.58, 0.7, 0.82, 0.93])
_OUTMATCHED, _LONGEST, _REPEATED, _PREDICTED = range(4)
_ODDS_BY_STANDING = (0.15, 1, 1.6, 2)
_PROBABILITY_BANDS = (0.1, 0.3, 0.7)
_RECYCLED_PRIORS = (0.02, 0.06, 0.13, 0.3, 0.04, 0.12, 0.28, 0.55)  # after a token; after a pair
_RECYCLED_TOKENS = 4
_ROUNDS_REMEMBERED = 2000


class _Follower(NamedTuple):
    token: int
    kind: int
    origin: Origin


class NgramDrafter(HostDrafter):
    def __init__(self, args: ServerArgs, target: ModelRunner) -> None:
        super().__init__(args, target)
        self._shortest = args.speculative_ngram_min_match
        self._longest = args.speculative_ngram_max_match
        self._recycler = Recycler(args.speculative_ngram_capacity)
        self._bands = torch.tensor(_PROBABILITY_BANDS, device=target.device.torch)
        self._indexes: WeakKeyDictionary[Request, SuffixIndex] = WeakKeyDictionary()
        self._seen: HostCopy | None = None  # [rows, 2, followers] of the target's tokens and bands
        # For greedy requests, and for sampled ones.
        self._calibrations = [Calibration(_priors(), _ROUNDS_REMEMBERED) for _ in range(2)]

    def draft(self, request: Request, limits: Limits) -> HostTree:
        steps, topk, nodes = limits.shape
        index, by_kind = self._index(request), self._calibrations[request.is_sampled].probs
        tree, ends = HostTree.root(), [self._end(request.token_ids)]
        index.note_source(ends[0])
        waiting: list[tuple[float, int, int, Child]] = []
        arrivals = count()
        grammar = GrammarFilter(request.constraint) if request.constraint else None
        while (node := len(tree) - 1) < nodes - 1:
            if tree.depths[node] < min(steps, request.tokens_left - 1):
                followers = self._followers(request, index, ends[node])
                children = [Child(float(by_kind[it.kind]), it.token, it.origin) for it in followers]
                children = grammar.revise(tree, children) if grammar else children
                scale = tree.probs[node] / max(sum(child.prob for child in children), 1)
                for child in heapq.nlargest(topk, children):
                    if (prob := child.prob * scale) >= limits.min_prob:
                        heapq.heappush(waiting, (-prob, next(arrivals), node, child))
            if not waiting:
                break
            negated, _, parent, child = heapq.heappop(waiting)
            tree.add(child.token, parent, -negated, child.origin)
            ends.append((*ends[parent][1:], child.token))
        return tree

    def is_needed_by(self, request: Request) -> bool:
        return bool(request.sampling.prediction_ids or request.constraint)

    def forget_texts(self) -> None:
        self._recycler.clear()

    def state_dict(self) -> State:
        greedy, sampled = (calibration.state_dict() for calibration in self._calibrations)
        return join_states({"greedy": greedy, "sampled": sampled})

    def load_state_dict(self, state: State) -> None:
        for calibration, name in zip(self._calibrations, ("greedy", "sampled"), strict=True):
            calibration.load_state_dict(part_of(state, name))

    def inspect(self, round: Round, logits: Tensor) -> None:
        """While others draft and it is not asked to, it does not spend the time to learn."""
        self._seen = None
        if round.answering and (self.trees or not round.drafting):
            probs, token_ids = self.target.ops.top_tokens(
                logits, min(_RECYCLED_TOKENS, logits.shape[1]), 1
            )
            bands = torch.bucketize(probs, self._bands)
            self._seen = round.readback.add(torch.stack([token_ids, bands], 1))

    def observe(self, round: Round, outcomes: Outcomes) -> None:
        if self._seen:
            self._calibrate(outcomes)
            self._recycle(outcomes, self._seen())

    def _calibrate(self, outcomes: Outcomes) -> None:
        evidence: list[tuple[list[int], list[int]]] = [([], []), ([], [])]
        for job, outcome in outcomes.items():
            request = job.request
            # It has not been drafted for, or its grammar overrules the target.
            if request not in self._indexes or request.constraint:
                continue
            index, (tried, accepted) = self._index(request), evidence[request.is_sampled]
            end = self._end(request.token_ids)
            for token in outcome.token_ids:  # whether or not drafts were verified there
                for follower in self._followers(request, index, end):
                    tried.append(follower.kind)
                    accepted += [follower.kind] * (follower.token == token)
                end = (*end[1:], token)
        for calibration, (tried, accepted) in zip(self._calibrations, evidence, strict=True):
            calibration.learn(tried, accepted)

    def _recycle(self, outcomes: Outcomes, seen: np.ndarray) -> None:
        rows = iter(seen.tolist())
        for job, outcome in outcomes.items():
            tree, (before, root) = outcome.tree, self._end(job.request.token_ids)[-2:]
            token_ids = [root, *tree.token_ids[1:]]
            earlier = [before, *(token_ids[parent] for parent in tree.parents[1:])]
            followers = [tuple(zip(*next(rows), strict=True)) for _ in token_ids]
            # The accepted path goes last, since its contexts were the true ones.
            for node in (*range(1, len(tree)), 0, *outcome.path):
                salt = job.request.draft_salt
                self._recycler.note(salt, earlier[node], token_ids[node], followers[node])

    def _index(self, request: Request) -> SuffixIndex:
        if (index := self._indexes.get(request)) is None:
            prediction = request.sampling.prediction_ids
            if prediction:  # after the prompt's end, so that the answer's start matches it
                prediction = (*self._end(request.token_ids[: request.prompt_length]), *prediction)
            sources = (prediction, *request.sampling.respelled_ids)
            index = self._indexes[request] = SuffixIndex(self._shortest, self._longest, sources)
        index.extend(request.token_ids[len(index) :])
        return index

    def _end(self, token_ids: Sequence[int]) -> tuple[int, ...]:
        """Always of one length, padded with an id that matches nothing."""
        size = max(self._longest, 2)
        return (*[-2] * (size - len(token_ids)), *token_ids[-size:])

    def _followers(
        self, request: Request, index: SuffixIndex, end: tuple[int, ...]
    ) -> list[_Follower]:
        followers, of_pair = self._recycler.followers(request.draft_salt, end)
        first = 1 + of_pair * (len(_PROBABILITY_BANDS) + 1)
        recycled = {token: first + band for token, band in followers}

        matches, found = index.followers(end), []
        best = max(matches.values(), default=None)
        for token, match in matches.items():
            is_predicted = index.source_of(match.place) == 0
            standing = _PREDICTED if is_predicted else _REPEATED if match.count > 1 else _LONGEST
            standing = standing if match is best else _OUTMATCHED
            matched = standing * len(_LENGTH_BANDS) + bisect_right(_LENGTH_BANDS, match.length)
            kind = matched * (len(_RECYCLED_PRIORS) + 1) + recycled.pop(token, 0)
            found.append(
                _Follower(token, kind, Origin.PREDICTION if is_predicted else Origin.NGRAM)
            )
        return found + [_Follower(token, kind, Origin.NGRAM) for token, kind in recycled.items()]


def _priors() -> np.ndarray:
    odds = np.outer(_ODDS_BY_STANDING, _PRIOR_BY_LENGTH / (1 - _PRIOR_BY_LENGTH))
    matched, recycled = np.append(0, odds / (1 + odds)), np.append(0, _RECYCLED_PRIORS)
    priors: np.ndarray = 1 - np.outer(1 - matched, 1 - recycled).ravel()
    return priors
