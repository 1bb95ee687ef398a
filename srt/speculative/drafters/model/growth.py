"""The device's part of drafting: the passes that grow a tree, and the choice of its best nodes.

On a GPU that is one graph, so all that differs from round to round comes in as tensors.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from srt.backends.draft_sampler import Noise
from srt.backends.growth_ops import GrowthPlan
from srt.backends.tree_ops import Trees
from srt.model_executor.batch import Rows, assemble
from srt.model_executor.runner import ModelRunner
from srt.model_executor.staging import Array
from srt.models.heads.base import Focus, Head
from srt.models.interface import Batch, ModelOutput
from srt.speculative.drafters.model.acceptance import SCORE_BOUNDS
from srt.speculative.drafters.model.expansion_policy import ExpansionPolicy
from srt.speculative.drafters.model.features import FeatureStore
from srt.speculative.drafters.model.levels import LevelInputs, LevelPasses
from srt.speculative.drafters.model.logit_correction import CorrectionInputs, LogitCorrection
from srt.speculative.drafters.model.sizes import DraftSize
from srt.speculative.drafters.model.vocabulary import FirstTokens
from srt.speculative.origin import Origin
from srt.speculative.tree import Tree, TreeArrays


class Extension(NamedTuple):
    """A pass over the trunks' last positions."""

    rows: Rows
    earlier_slots: Array  # [rows], where the features of the position before are
    text_positions: Array | None  # as in TreeLayout


class DraftInputs(NamedTuple):
    roots: Extension
    levels: LevelInputs
    policy: ExpansionPolicy
    noise: Noise | None
    joined: TreeArrays
    correction: CorrectionInputs | None
    first_tokens: FirstTokens | None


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

    def extend(
        self, given: Extension, trunks: Tensor, max_rows: int, focus: Focus = ()
    ) -> tuple[Batch, ModelOutput]:
        batch, features = assemble(given.rows, trunks, max_rows), None
        if (head := self.head) and self._features:
            stored = self._features.read(given.earlier_slots)
            features = head.project(stored.to(self._runner.ops.activation_dtype))
        layout = replace(batch.layout, text_positions=given.text_positions)
        batch = replace(batch, layout=layout, features=features, variant=focus)
        return batch, self._runner.forward(batch)

    def grow(self, size: DraftSize, inputs: DraftInputs, trunks: Tensor) -> list[Tensor]:
        """The tensors of the merged tree's likeliest nodes, and `Expansion.candidates`."""
        ((token_ids, parents, depths, bands), probs), steps = self._draft(size, inputs, trunks)
        indices = torch.stack([token_ids, parents, depths, torch.full_like(depths, Origin.MODEL)])
        ops, joined = self._runner.ops, Tree(*inputs.joined, size.joined_depth)
        best = Tree(indices, probs, steps).merged(ops, joined).best(ops, size.nodes)
        return [best.indices, best.probs, torch.stack([token_ids, parents, bands])]

    def _draft(self, size: DraftSize, inputs: DraftInputs, trunks: Tensor) -> tuple[Trees, int]:
        if head := self.head:
            head.focus(size.focus)
        roots, output = self.extend(inputs.roots, trunks, size.rows_a_request, size.focus)
        logits = head.logits(roots, output) if head else output.logits
        by_request = logits.unflatten(0, (size.requests, -1))
        correction = None
        if inputs.correction:
            correction = self._correction.begin(inputs.correction, by_request[:, 0])
        plan = GrowthPlan(
            *(size.steps, size.topk, inputs.levels.slots, self._bounds, inputs.policy.probs),
            token_map=head.token_map if head else None,
            noise_ids=self._noise_ids,
            max_token_id=self._runner.config.vocab_size - 1,  # the target may have further ids
            correction=correction.terms if correction else None,
            noise=inputs.noise,
            stop=inputs.policy.stop,
        )
        logits = by_request[:, -1].contiguous()
        rows = roots.output_rows.view(size.requests, -1)[:, -1:]
        if inputs.first_tokens:
            logits = inputs.first_tokens.restrict(logits)
        levels = LevelPasses(self._runner, inputs.levels, size.shape, roots, output, rows)
        trees, depth = self._runner.ops.grow_trees(plan, logits, roots.token_ids[rows], levels)
        if correction:
            correction.finish(leaves=1 + (depth - 1) * size.topk)
        return trees, depth
