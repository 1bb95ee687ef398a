"""Draft trees: a batch of them on the device, or one on the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from srt.backends.tree_ops import ABSENT, TreeOps, Trees, num_candidates
from srt.model_executor.batch import Nodes
from srt.model_executor.device import Device
from srt.model_executor.staging import Array, Filled, stage
from srt.speculative.origin import Origin


class TreeShape(NamedTuple):
    steps: int  # draft passes, and so the greatest depth
    topk: int  # children of a node, and nodes that a draft pass expands
    nodes: int  # rows that the target verifies, the root included

    @property
    def candidates(self) -> int:
        return num_candidates(self.steps, self.topk)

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

    @property
    def tensors(self) -> Trees:
        return Trees(self.indices, self.probs)

    def merged(self, ops: TreeOps, other: "Tree") -> "Tree":
        """With a drafter's that is trusted less. A prediction's and a grammar's drafts are counted
        as theirs, whoever else found them."""
        if other.size == 1:
            return self
        depths, labels = (self.max_depth, other.max_depth), (Origin.PREDICTION, Origin.GRAMMAR)
        both = ops.merge_trees(self.tensors, other.tensors, depths, *labels)
        return Tree(*both, max(depths), [*map(max, self.min_drafts, other.min_drafts)])

    def best(self, ops: TreeOps, size: int) -> "Tree":
        """The `size` likeliest nodes, likeliest first. Any leading part of them is a tree."""
        return self._cut_to(ops.best_nodes(self.tensors, size), size)

    def leading(self, size: int) -> "Tree":
        return self._cut_to(self.tensors.leading(size), size)

    def _cut_to(self, nodes: Trees, size: int) -> "Tree":
        drafts = [min(drafts, size - 1) for drafts in self.min_drafts]
        return Tree(*nodes, min(self.max_depth, size - 1), drafts)


def node_rows(ops: TreeOps, indices: Tensor, max_depth: int, slots: Tensor) -> Nodes:
    """A Tree's nodes below the root as rows of a pass; node i takes slots[:, i - 1]."""
    paths = ops.node_paths(indices, max_depth, slots)
    return Nodes(indices[0, :, 1:], slots, indices[2, :, 1:], paths)
