"""Takes what a correction's fit needs of a round to the host, within the round's one wait."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from srt.backends.correction_ops import Correction, Followers, Rejected, recall_terms
from srt.backends.draft_sampler import SCORE_TEMPERATURE
from srt.managers.worker.requests import Job
from srt.model_executor.device import Device
from srt.model_executor.readback import Readback
from srt.models.heads.correction_factors import RECALL_TERMS
from srt.speculative.drafters.model.correction_fit import Samples
from srt.speculative.drafters.model.hindsight import Past
from srt.speculative.drafters.model.rejections import FOLLOWERS
from srt.speculative.drafters.model.vocabulary import Columns
from srt.speculative.verifier import Outcomes

ANY_TOKEN = -2  # of a leaf that stands for all nodes at its depth
_MAX_REQUESTS, _MAX_LEAVES = 2, 24  # the first so many count
_FIELDS = 5 + 2 * RECALL_TERMS  # of a candidate: see `write`
_MIN_PROB = 1e-20  # a less likely candidate was ruled out


class SampleTable:
    def __init__(self, device: Device, max_width: int) -> None:
        shape = (_MAX_REQUESTS, _MAX_LEAVES, min(FOLLOWERS, max_width), _FIELDS)
        self._table = device.zeros(shape, torch.float32)
        self.expect((), 0)

    def expect(self, jobs: Sequence[Job], nodes: int) -> None:
        """These jobs are about to be drafted for, with up to so many nodes each."""
        self._jobs, self._nodes = jobs[:_MAX_REQUESTS], nodes
        self._copies: tuple[Callable[[], np.ndarray], ...] = ()

    def write(self, terms: Correction, leaves: int, past: Past, columns: Columns) -> None:
        """On the device, when the trees are grown and so many leaves are noted."""
        noted, rejected = (*terms.noted.leaves.unbind(2), *terms.noted.followers), terms.rejected
        token_ids, depths, probs, own = (
            it[:_MAX_REQUESTS, : min(leaves, _MAX_LEAVES)] for it in noted
        )
        requests, leaves = token_ids.shape
        pairs, places = past.logits[:requests], own.flatten(1)[:, None].expand(-1, 2, -1)
        sources = pairs, pairs.softmax(2), past.remembered[:requests]
        recalled = recall_terms(*(it.gather(2, places) for it in sources))

        rejected = Rejected(*(it[:requests] for it in rejected))
        is_there = own[:, :, :, None] == rejected.followers.flatten(1)[:, None, None]
        changes = (is_there * rejected.changes_for(token_ids)[:, :, None]).sum(3)

        fields = token_ids[:, :, None], depths[:, :, None], columns.token_ids(own), probs, changes
        table = self._table.fill_(-1)[:requests, :leaves]
        table[..., :5] = torch.stack([it.float().expand_as(probs) for it in fields], 3)
        table[..., 5:] = recalled.flatten(1, 2).mT.unflatten(1, (leaves, -1))

    def inspect(self, readback: Readback, target: Followers) -> None:
        """target: by row of its pass"""
        if self._jobs:
            rows = slice(len(self._jobs) * self._nodes)
            self._copies = (
                _add_floats(readback, self._table[: len(self._jobs)]),
                _add_floats(readback, target.probs[rows]),
                readback.add(target.token_ids[rows]),
            )

    def take(self, outcomes: Outcomes, columns: Columns) -> Samples | None:
        """Of the nodes that both the draft expanded and the target reached."""
        jobs, copies = self._jobs, self._copies
        self.expect((), 0)
        if not copies:
            return None
        tables, target_probs, target_ids = (copy() for copy in copies)
        found, rows = [], []
        for job, table in zip(jobs, tables, strict=True):
            if (outcome := outcomes.get(job)) is None or outcome.logits is None:
                continue
            token_ids, depths = table[:, 0, :2].T
            path = columns.whole_ids([outcome.tree.token_ids[node] for node in outcome.path])
            for depth, node in enumerate([0, *outcome.path]):
                is_it = depths == depth
                if depth:
                    is_it &= (token_ids == path[depth - 1]) | (token_ids == ANY_TOKEN)
                if is_it.sum() == 1 and outcome.first_row + node < len(target_ids):
                    found.append(table[is_it.argmax()])
                    rows.append(outcome.first_row + node)
        if not found:
            return None
        fields = np.stack(found).astype(float)
        _, depths, followers, probs, changes = np.moveaxis(fields[:, :, :5], 2, 0)
        is_same = followers[:, :, None] == columns.first_ids(target_ids[rows, None])
        sharp = target_probs[rows, None] ** (1 / SCORE_TEMPERATURE)
        wanted = (is_same * sharp).sum(2) / sharp.sum(2) * (probs > _MIN_PROB)
        logits = np.log(probs.clip(min=_MIN_PROB))
        return Samples(depths[:, 0].astype(int), logits, fields[:, :, 5:], changes, wanted)


def _add_floats(readback: Readback, tensor: Tensor) -> Callable[[], np.ndarray]:
    """A readback takes only int64, so their bits travel as such, in pairs."""
    size, shape, flat = tensor.numel(), tensor.shape, tensor.flatten()
    copy = readback.add((pad(flat, (0, 1)) if size % 2 else flat).view(torch.int64))
    return lambda: copy().view(np.float32)[:size].reshape(shape)
