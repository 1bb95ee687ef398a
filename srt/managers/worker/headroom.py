"""The memory that a GPU's pools must leave free: for the largest step, and for graphs.

The plan estimates it before any weight is read. The pools are then sized by a measurement.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from srt.args.server_args import ServerArgs
from srt.backends.layout import PADDING_SLOT
from srt.backends.reference import Ops
from srt.layers.experts import Experts
from srt.layers.layer import Layer
from srt.managers.worker.requests import Job
from srt.model_executor.batch import Segment, StateUse, build_batch
from srt.model_executor.device import Device
from srt.model_executor.state_pool import StatePool
from srt.model_executor.window_table import ENTRY_BYTES
from srt.models.config import ModelConfig
from srt.models.interface import LayerCache, Model
from srt.speculative.drafters.model.source import DraftSource
from srt.speculative.planner.constants import MAX_BATCH_DRAFTS, MAX_DRAFTS
from srt.weights.spec import stacks

_EXPERT_ROWS = 24  # about where a product is bound by arithmetic, and no longer by memory
_SCORED_ROWS = 256  # the most prompt tokens that get logprobs in a step
GRAPH_ROWS = 256  # of the largest graph
_MIN_GRAPH_ROWS = 16  # reserved for it, so that a lone request's n-grams have graphs too
_GRAPH_SCRATCH = 128 << 20  # for the kernels' split sums, and the trunks of a whole batch


def prefill_chunk(args: ServerArgs, usual: int, model: ModelConfig) -> int:
    """A chunk reads every expert, so by default it has enough rows for each to repay that."""
    for_experts = (_EXPERT_ROWS * it.num_experts // it.top_k for it in model.mixtures)
    return args.chunked_prefill_size or max([usual, *for_experts])


def tree_slots(args: ServerArgs) -> int:
    """The most that one request's drafts take, in the target or in a draft model."""
    if args.speculative_algorithm is None:
        return 0
    expanded = (args.speculative_num_steps or 0) * (args.speculative_eagle_topk or 0)
    return max(args.speculative_num_draft_tokens or MAX_DRAFTS, expanded)


@dataclass(frozen=True)
class StepSize:
    rows: int
    tree_rows: int  # the roots and drafts among them

    @classmethod
    def largest(cls, args: ServerArgs, target: ModelConfig, chunk: int, states: StatePool) -> Self:
        """A whole chunk of a prompt, beside a tree for every request that can run."""
        running, drafts = args.max_running_requests, 0
        if target.recurrences:
            running = min(running, states.max_requests)
        if nodes := args.speculative_num_draft_tokens:
            drafts = running * nodes
        elif args.speculative_algorithm:
            drafts = min(running * MAX_DRAFTS, MAX_BATCH_DRAFTS)
        if states.num_states:
            drafts = min(drafts, states.max_drafts)
        longest = args.context_length or target.max_positions
        if (size := prefill_chunk(args, chunk, target)) < 0:
            size = longest
        prompts = min(size, longest * running, args.max_total_tokens or size)
        return cls(prompts + running + drafts, running + drafts)

    @property
    def outputs(self) -> int:
        """The rows that get logits. A step with trees and logprobs at their most is split."""
        return min(max(self.tree_rows, _SCORED_ROWS), self.rows)

    @property
    def graph_rows(self) -> int:
        return min(max(self.tree_rows, _MIN_GRAPH_ROWS), GRAPH_ROWS)

    def room_for_drafts(self, jobs: Sequence[Job]) -> int:
        """The rows that these jobs leave over. Each draft also gets logits."""
        rows = sum(len(job.token_slots) for job in jobs)
        outputs = sum(len(job.scored_ids) + job.reaches_root for job in jobs)
        return max(min(self.rows - rows, self.outputs - outputs), 0)

    def step_bytes(self, model: ModelConfig, itemsize: int, feature_width: int) -> int:
        """The logits are copied once."""
        row = _row_bytes(model, itemsize) + 2 * feature_width * itemsize
        return self.rows * row + 2 * self.outputs * model.vocab_size * 4

    def graph_bytes(
        self, args: ServerArgs, target: ModelConfig, draft: DraftSource | None, itemsize: int
    ) -> int:
        """Graphs share the memory of the largest, and a buffer that its logits are copied to."""
        if args.disable_cuda_graph:
            return 0
        tokens = target.vocab_size // args.tp_size
        if draft:
            tokens += draft.head.vocab_size(draft.model) if draft.head else draft.model.vocab_size
        row = _row_bytes(target, itemsize) + 2 * tokens * 4
        scratch = _GRAPH_SCRATCH
        if any(it.window for it in target.attentions):  # see `WindowTable.translate`
            longest = args.context_length or target.max_positions
            scratch += ENTRY_BYTES * args.max_running_requests * longest
        return self.graph_rows * row + scratch


def measure_step(
    model: Model,
    caches: Sequence[LayerCache],
    ops: Ops,
    device: Device,
    size: StepSize,
    longest: int,
) -> int:
    """The bytes that such a pass and its draws take. It uses no slot but the padding one.

    longest: the most keys that a request can have
    """
    vocab_size = model.config.vocab_size
    token_ids = np.random.default_rng(0).integers(vocab_size, size=size.rows - 1).tolist()
    segments = [Segment(np.full(longest, PADDING_SLOT), [0], 1, StateUse(length=longest - 1))]
    for first in range(0, len(token_ids), longest):
        chunk = token_ids[first : first + longest]
        outputs = min(max(size.outputs - 1 - first, 0), len(chunk))
        segments.append(Segment(np.full(len(chunk), PADDING_SLOT), chunk, outputs, StateUse()))
    filters = device.upload(np.tile(np.array([1, 40, 0.9, 0], np.float32), (size.outputs, 1)))
    counters = device.zeros((size.outputs, 2), torch.int64)

    def run() -> None:
        output = model.forward(build_batch(device, segments), caches)
        held = [torch.cat(output.features, 1)] if output.features else []
        if output.logits.shape[1] < vocab_size:  # rank 0 gets those of the others
            held += [output.logits.clone(), output.logits.new_empty(size.outputs, vocab_size)]
        # Prompts' logprobs and the gathering of logits each copy them.
        ops.sample(output.logits.new_zeros(size.outputs, vocab_size), filters, counters)

    return device.peak_memory(run)


def _row_bytes(model: ModelConfig, itemsize: int) -> int:
    """One layer's activations live at a time, beside the stream."""
    widest = max(_activation_bytes(layer, itemsize) for layer in set(model.layers))
    return widest + 4 * model.hidden_size * itemsize


def _activation_bytes(layer: Layer, itemsize: int) -> int:
    """Of one row, in whichever part has more. A mixer's kernel has a float32 scratch row."""
    matrices = stacks(spec for spec in layer.mixer.weights() if spec.is_matrix).values()
    mixer = max(sum(spec.shape[0] for spec in specs) for specs in matrices) * (2 * itemsize + 4)
    part = layer.feed_forward
    if not isinstance(part, Experts):
        return max(mixer, 3 * part.intermediate_size * itemsize)
    each = 3 * part.expert.intermediate_size * itemsize + 4 * part.expert.hidden_size
    shared = 3 * part.shared.intermediate_size * itemsize if part.shared else 0
    return max(mixer, part.top_k * each + shared)
