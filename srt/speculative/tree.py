"""Draft trees: a batch of them on the device, or one on the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from srt.model_executor.batch import Nodes
from srt.model_executor.device import Device
from srt.model_executor.staging import Array, Filled, stage
from srt.speculative.origin import Origin

ABSENT = -1.0  # the probability of a column that holds no node


class TreeShape(NamedTuple):
    steps: int  # draft passes, and so the greatest depth
    topk: int  # children of a node, and nodes that a draft pass expands
    nodes: int  # rows that the target verifies, the root included

    @property
    def candidates(self) -> int:
        return self.topk + (self.steps - 1) * self.topk**2 if self.steps else 0

    @property
    def draft_slots(self) -> int:
        """For the nodes that the draft expands."""
        return (self.steps - 1) * self.topk

    @property
    def spare_slots(self) -> int:
        """The draft's nodes and the target's take turns in the same slots."""
        return max(self.nodes - 1, self.draft_slots)

    def within(self, spare_slots: int) -> "TreeShape":
        """This shape, cut down to what the slots allow and the nodes can use."""
        drafts = min(self.nodes - 1, spare_slots)
        cut = self._replace(steps=min(self.steps, drafts, 1 + spare_slots // self.topk))
        return cut._replace(nodes=1 + min(drafts, cut.candidates))


class Child(NamedTuple):
    prob: float  # if its parent is accepted
    token: int
    origin: Origin


@dataclass(frozen=True)
class HostTree:
    """One row of a Tree."""

    token_ids: list[int]
    parents: list[int]
    depths: list[int]
    origins: list[int]
    probs: list[float]  # empty in a tree that was read back from the device

    @classmethod
    def root(cls) -> "HostTree":
        return cls([0], [0], [0], [Origin.MODEL], [1.0])

    def __len__(self) -> int:
        return len(self.parents)

    def add(self, token: int, parent: int, prob: float, origin: int) -> None:
        self.token_ids.append(token)
        self.parents.append(parent)
        self.depths.append(self.depths[parent] + 1)
        self.origins.append(origin)
        self.probs.append(prob)


class TreeArrays(NamedTuple):
    """The tensors of a Tree."""

    indices: Array
    probs: Array

    @classmethod
    def of(cls, trees: Sequence[HostTree]) -> "TreeArrays":
        indices = np.zeros((4, len(trees), max(map(len, trees))), np.int64)
        probs = np.full(indices.shape[1:], ABSENT, np.float32)
        for row, tree in enumerate(trees):
            indices[:, row, : len(tree)] = tree.token_ids, tree.parents, tree.depths, tree.origins
            probs[row, : len(tree)] = tree.probs
        return cls(indices, Filled(probs, ABSENT))


@dataclass(frozen=True)
class Tree:
    """A tree for each request. Column 0 is the root, and parents come before children."""

    indices: Tensor  # [4, requests, size], in the order of HostTree's fields
    probs: Tensor  # [requests, size], that the target accepts the node, and so its whole path
    max_depth: int
    min_drafts: Sequence[int] = ()  # that each tree has, as far as the host knows

    @classmethod
    def upload(cls, device: Device, trees: Sequence[HostTree]) -> "Tree":
        max_depth, drafts = max(max(it.depths) for it in trees), [len(it) - 1 for it in trees]
        return cls(*stage(device, TreeArrays.of(trees)), max_depth, drafts)

    def download(self) -> list[HostTree]:
        """It waits for the device. Absent columns must come last, as after `best`."""
        trees = []
        for fields, probs in zip(
            self.indices.transpose(0, 1).tolist(), self.probs.tolist(), strict=True
        ):
            size = sum(prob >= 0 for prob in probs)
            trees.append(HostTree(*(it[:size] for it in (*fields, probs))))
        return trees

    @property
    def size(self) -> int:
        return self.indices.shape[2]

    def best(self, size: int) -> "Tree":
        """The `size` likeliest nodes, likeliest first. No child is likelier than its parent and
        ties go to the earlier column, so they form a tree, and so does any leading part."""
        probs, order = self.probs.sort(dim=1, descending=True, stable=True)
        kept = order[:, :size]
        new_columns = torch.arange(kept.shape[1], device=kept.device).expand_as(kept)
        column_of = torch.zeros_like(order).scatter_(1, kept, new_columns)
        indices = self.indices.gather(2, kept.expand(4, -1, -1))
        indices[1] = column_of.gather(1, indices[1])
        return Tree(indices, probs, self.max_depth, self.min_drafts).leading(size)

    def leading(self, size: int) -> "Tree":
        return Tree(
            self.indices[:, :, :size],
            self.probs[:, :size],
            min(self.max_depth, size - 1),
            [min(drafts, size - 1) for drafts in self.min_drafts],
        )


def branch_width(max_depth: int) -> int:
    """A power of two, since few widths make few tapes."""
    return 1 << max(max_depth - 1, 0).bit_length()


def node_rows(indices: Tensor, max_depth: int, slots: Tensor) -> Nodes:
    """A Tree's nodes below the root as rows of a pass; node i takes slots[:, i - 1]."""
    token_ids, parents, depths, _ = indices
    requests, drafts = slots.shape
    width = branch_width(max_depth)
    # [requests, steps up * drafts]. Each turn doubles the steps, and how far `parents` reach.
    above = torch.arange(1, 1 + drafts, device=slots.device).expand_as(slots)
    while above.shape[1] < width * drafts:
        above, parents = torch.cat([above, parents.gather(1, above)], 1), parents.gather(1, parents)
    slot_of = torch.nn.functional.pad(slots, (1, 0))
    at, values = (it.gather(1, above).view(requests, width, drafts).mT for it in (depths, slot_of))
    paths = slots.new_zeros(requests, drafts, 1 + width).scatter_(2, at, values)  # by depth
    return Nodes(token_ids[:, 1:], slots, depths[:, 1:], paths[:, :, 1:])
