"""The device's part of drafting a block: the context's new KV, one pass, and the tree.

On a GPU that is one graph, so all that differs from round to round comes in as tensors.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from srt.backends.draft_sampler import NOISY_TOKENS, SCORE_TEMPERATURE, Noise
from srt.backends.layout import TreeLayout, View
from srt.backends.noise import gumbel_noise_of, noise_keys
from srt.model_executor.batch import Rows, assemble
from srt.model_executor.runner import ModelRunner
from srt.model_executor.staging import Array
from srt.models.heads.correction_factors import HINDSIGHT_DEPTHS
from srt.models.heads.dflash import DFlashHead
from srt.speculative.drafters.block.paths import likeliest_paths
from srt.speculative.drafters.model.acceptance import SCORE_BOUNDS
from srt.speculative.drafters.model.features import FeatureStore
from srt.speculative.drafters.model.logit_correction import CorrectionInputs, LogitCorrection
from srt.speculative.drafters.model.sizes import DraftSize
from srt.speculative.origin import Origin
from srt.speculative.tree import Tree, TreeArrays

# Merging compares every pair of nodes, and most candidates are far too unlikely to matter. The
# count does not follow the tree's size, which a graph pads.
_MERGED_NODES = 96


class Context(NamedTuple):
    """Tokens of any requests that the target has computed, and the draft has not."""

    positions: Array
    slots: Array


class BlockInputs(NamedTuple):
    context: Context
    blocks: Rows
    views: tuple[tuple[Array, ...], ...]  # the fields of each
    first_kinds: Array  # [steps]: a draft's kind is its depth's entry plus its score's band
    kind_probs: Array | None  # as ExpansionPolicy's
    noise: Noise | None
    joined: TreeArrays
    correction: CorrectionInputs | None


class BlockGrowth:
    def __init__(
        self,
        runner: ModelRunner,
        head: DFlashHead,
        features: FeatureStore,
        correction: LogitCorrection,
    ) -> None:
        self._runner, self._head = runner, head
        self._features, self._correction = features, correction
        self._bounds = runner.device.upload(SCORE_BOUNDS.astype(np.float32))

    def store(self, context: Context) -> None:
        positions, slots = context
        features = self._features.read(slots).to(self._runner.ops.activation_dtype)
        none = slots[:0]  # nothing attends
        layout = TreeLayout(positions, slots, none, none, none, none, max_rows=0)
        self._head.store_context(features, layout, self._runner.caches)

    def grow(self, size: DraftSize, inputs: BlockInputs, trunks: Tensor) -> list[Tensor]:
        """The tensors of the merged tree's likeliest nodes, and `Expansion.candidates`."""
        if len(inputs.context.slots):
            self.store(inputs.context)
        token_ids, scores = self._score_rows(size, inputs, trunks)
        scores, picks = scores.nan_to_num_(0).clamp_(max=1).topk(size.topk)
        kinds = (torch.bucketize(scores, self._bounds) + inputs.first_kinds[:, None, None]).flatten(
            1
        )
        if inputs.kind_probs is not None:
            scores = inputs.kind_probs.gather(1, kinds).view_as(scores)
        paths = likeliest_paths(scores, picks * (scores.shape[2] > 1))

        by_choice = token_ids.gather(2, picks.flatten(2)).flatten(1), kinds
        token_ids, kinds = (pad(it.gather(1, paths.choices), (1, 0)) for it in by_choice)
        origins = torch.full_like(kinds, Origin.MODEL)
        indices = torch.stack([token_ids, paths.parents, paths.depths, origins])
        ops, joined = self._runner.ops, Tree(*inputs.joined, size.joined_depth)
        own = Tree(indices, paths.probs, size.steps).best(ops, max(_MERGED_NODES, size.nodes))
        best = own.merged(ops, joined).best(ops, size.nodes)
        return [best.indices, best.probs, torch.stack([token_ids, paths.parents, kinds])]

    def _score_rows(
        self, size: DraftSize, inputs: BlockInputs, trunks: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each row's likeliest tokens [requests, steps, tokens], and their scores [requests, steps,
        states, tokens]. With a selector, there is a state for each token of the row before."""
        head, noise, by_row = self._head, inputs.noise, (size.requests, size.steps)
        rows = head.format.first_scoring_row + size.steps
        views = tuple(View(*fields) for fields in inputs.views)
        batch = replace(assemble(inputs.blocks, trunks, rows), views=views)
        output = self._runner.forward(batch)
        logits, selector = output.logits, head.format.selector
        if inputs.correction:
            self._correct(logits.unflatten(0, by_row), inputs.correction)

        wanted = selector.top_k if selector else NOISY_TOKENS if noise else 1
        count = max(min(wanted, logits.shape[1]), size.topk)
        probs, columns = self._runner.ops.top_tokens(logits, count, SCORE_TEMPERATURE)
        token_ids = (columns if head.token_map is None else head.token_map[columns]).view(
            *by_row, -1
        )
        scores = logits.gather(1, columns).view(*by_row, 1, -1)
        if noise:  # the target's own: see DraftSampler
            keys = noise_keys(noise.seeds, noise.indices)[..., None]
            scores += (gumbel_noise_of(keys, token_ids) * noise.temperatures[:, None, None])[
                :, :, None
            ]
        if selector:
            roots = batch.token_ids[::rows, None, None].expand(-1, 1, count)
            before = torch.cat([roots, token_ids[:, :-1]], 1).flatten(0, 1)
            added = head.transitions(output.features[0], before, token_ids.flatten(0, 1))
            scores = scores + added.unflatten(0, by_row)
        # The rest of the vocabulary keeps the share that it had.
        return token_ids, (scores / SCORE_TEMPERATURE).softmax(3) * probs.sum(1).view(*by_row, 1, 1)

    def _correct(self, logits: Tensor, inputs: CorrectionInputs) -> None:
        """In place, [requests, steps, vocabulary]. Each row costs a few sweeps of the vocabulary,
        so only the first are corrected. No row has scored the root."""
        correction = self._correction.begin(inputs, torch.zeros_like(logits[:, 0]))
        correction.apply_to_block(logits[:, :HINDSIGHT_DEPTHS])
