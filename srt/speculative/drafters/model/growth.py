"""The device's part of drafting: the passes that grow a tree, and the choice of its best nodes.

On a GPU that is one graph, so all that differs from round to round comes in as tensors.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from srt.backends.layout import StateLayout
from srt.model_executor.batch import Rows, assemble
from srt.model_executor.runner import ModelRunner
from srt.model_executor.staging import Array
from srt.models.heads.base import Head
from srt.models.interface import Batch, ModelOutput
from srt.speculative.drafters.model.acceptance import SCORE_BOUNDS
from srt.speculative.drafters.model.expansion_policy import ExpansionPolicy
from srt.speculative.drafters.model.features import FeatureStore
from srt.speculative.drafters.model.logit_correction import CorrectionInputs, LogitCorrection
from srt.speculative.drafters.model.sampler import DraftSampler, Noise
from srt.speculative.drafters.model.sizes import DraftSize
from srt.speculative.drafters.model.vocabulary import FirstTokens
from srt.speculative.merge import merge
from srt.speculative.origin import Origin
from srt.speculative.tree import Tree, TreeArrays


class Extension(NamedTuple):
    """A pass over the trunks' last positions."""

    rows: Rows
    earlier_slots: Array  # [rows], where the features of the position before are


class Levels(NamedTuple):
    """The passes that follow it, each over `topk` leaves of every request."""

    slots: Array  # [requests, (steps - 1) * topk]
    root_positions: Array  # [requests * topk]
    is_real: Array  # [requests * topk]: 1, and 0 for padding
    row_starts: Array
    states: tuple[Array, ...] | None  # slots, lengths, and input rows in the form of `slots`


class DraftInputs(NamedTuple):
    roots: Extension
    levels: Levels
    policy: ExpansionPolicy
    noise: Noise | None
    joined: TreeArrays
    correction: CorrectionInputs | None
    first_tokens: FirstTokens | None


class _Level(NamedTuple):
    """The candidates of one depth. Each is [requests, candidates]."""

    token_ids: Tensor
    parents: Tensor
    depths: Tensor
    bands: Tensor
    probs: Tensor


class Growth:
    def __init__(
        self,
        runner: ModelRunner,
        features: FeatureStore | None,
        correction: LogitCorrection,
        noise_ids: Tensor | None,
    ) -> None:
        self._runner, self._features = runner, features
        self._correction, self._noise_ids = correction, noise_ids
        self._bounds = runner.device.upload(SCORE_BOUNDS.astype(np.float32))

    @property
    def head(self) -> Head | None:
        return self._runner.model if isinstance(self._runner.model, Head) else None

    @property
    def has_kv(self) -> bool:
        return self.head is None or self.head.has_kv

    def extend(self, given: Extension, trunks: Tensor, max_rows: int) -> tuple[Batch, ModelOutput]:
        batch = assemble(given.rows, trunks, max_rows)
        if (head := self.head) and self._features:
            features = self._features.read(given.earlier_slots)
            projected = head.project(features.to(self._runner.ops.activation_dtype))
            batch = replace(batch, features=projected)
        return batch, self._runner.forward(batch)

    def grow(self, size: DraftSize, inputs: DraftInputs, trunks: Tensor) -> list[Tensor]:
        """The tensors of the merged tree's likeliest nodes, and `Expansion.candidates`."""
        levels = self._grow_levels(size, inputs, trunks)
        token_ids, parents, depths, bands, probs = (
            torch.cat(part, 1) for part in zip(*levels, strict=True)
        )
        indices = torch.stack([token_ids, parents, depths, torch.full_like(depths, Origin.MODEL)])
        own, joined = Tree(indices, probs, len(levels) - 1), Tree(*inputs.joined, size.joined_depth)
        best = merge(own, joined).best(size.nodes)
        return [best.indices, best.probs, torch.stack([token_ids, parents, bands])]

    def _grow_levels(self, size: DraftSize, inputs: DraftInputs, trunks: Tensor) -> list[_Level]:
        count, topk, head, policy = size.requests, size.topk, self.head, inputs.policy
        if head:
            head.focus(size.focus)
        roots, output = self.extend(inputs.roots, trunks, size.rows_a_request)
        by_request = self._logits(roots, output).unflatten(0, (count, -1))
        correction = None
        if inputs.correction:
            correction = self._correction.begin(inputs.correction, by_request[:, 0])
        token_map = head.token_map if head else None
        sampler = DraftSampler(self._runner.ops, token_map, inputs.noise, self._noise_ids)

        # The leaves whose children `logits` describes, each [requests, leaves] like their `rows`.
        batch, logits, rows = roots, by_request[:, -1], roots.output_rows.view(count, -1)[:, -1:]
        leaves, leaf_probs = trunks.new_zeros(count, 1), self._bounds.new_ones(count, 1)
        paths = trunks.new_zeros(count, 1, max(size.steps - 1, 1))
        levels, first_column = [_Level(leaves, leaves, leaves, leaves, leaf_probs)], 1
        if inputs.first_tokens:
            logits = inputs.first_tokens.restrict(logits)
        for depth in range(1, size.steps + 1):
            if correction:
                logits = correction.apply(logits, batch.token_ids[rows], depth)
            scores, token_ids = (it.view(count, -1) for it in sampler.best(logits, topk, depth))
            bands = torch.bucketize(scores.nan_to_num_(0), self._bounds)
            probs = scores if policy.probs is None else policy.probs.gather(1, bands)
            probs = (probs.view(count, -1, topk) * leaf_probs[:, :, None]).flatten(1)
            parents = leaves[:, :, None].expand(-1, -1, topk).flatten(1)
            levels.append(_Level(token_ids, parents, torch.full_like(bands, depth), bands, probs))
            if depth == size.steps:
                break
            leaf_probs, best = probs.topk(topk)
            if policy.goes_on and not policy.goes_on(leaf_probs):
                break

            leaves, parent_leaves = best + first_column, best // topk
            first_column += probs.shape[1]
            paths = paths.take_along_dim(parent_leaves[:, :, None], 1)
            batch = self._level(roots, inputs.levels, depth, token_ids.gather(1, best), paths)
            if head:
                carried = head.carry(output, rows.gather(1, parent_leaves).flatten())
                batch = replace(batch, features=carried)
            output = self._runner.forward(batch)
            logits, rows = self._logits(batch, output), batch.output_rows.view(count, -1)
        if correction:
            correction.finish()
        return levels

    def _level(
        self, roots: Batch, given: Levels, depth: int, token_ids: Tensor, paths: Tensor
    ) -> Batch:
        """The pass over the leaves at `depth`, whose own slots it adds to their `paths`."""
        topk = token_ids.shape[1]

        def of_level(by_node: Tensor) -> Tensor:
            return by_node.narrow_copy(1, (depth - 1) * topk, topk).view(-1)

        paths[:, :, depth - 1] = (slots := of_level(given.slots)).view(-1, topk)
        states = None
        if given.states:
            state_slots, lengths, input_rows = given.states
            states = StateLayout(
                state_slots, lengths, torch.zeros_like(slots), of_level(input_rows)
            )
        layout = replace(
            roots.layout,
            positions=torch.add(given.root_positions, given.is_real, alpha=depth * self.has_kv),
            slots=slots,
            branch_slots=paths.flatten(0, 1),
            row_starts=given.row_starts,
            max_rows=topk,
            states=states,
        )
        known_ids = token_ids.flatten().clamp(max=self._runner.config.vocab_size - 1)
        return Batch(known_ids, layout, torch.arange(len(slots), device=slots.device))

    def _logits(self, batch: Batch, output: ModelOutput) -> Tensor:
        return head.logits(batch, output) if (head := self.head) else output.logits
