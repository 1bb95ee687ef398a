"""Trees, and the walk down them, against brute force."""

from functools import reduce
from itertools import combinations, product
from random import Random

import pytest
import torch

from srt.backends.tree_ops import TreeOps
from srt.model_executor.device import open_device
from srt.sampling.sampler import NO_TOKEN
from srt.speculative.origin import Origin
from srt.speculative.tree import HostTree, Tree, TreeShape, node_rows
from srt.speculative.verifier import walk
from support.ci_register import register_cpu_ci, run_file

register_cpu_ci(est_time=5, suite="base-a-test-cpu")

OPS, SIZE = TreeOps(), 9
TOKEN_IDS, PARENTS, DEPTHS, ORIGINS = range(4)


def merge(first, second):
    return first.merged(OPS, second)


def lineage(parents, node):
    """The nodes from depth 1 down to `node`."""
    return [*lineage(parents, parents[node]), node] if node else []


def random_trees(rng):
    """A node's token is its column. Probabilities often tie, with a parent's or at zero."""
    trees = []
    for _ in range(3):
        parents = [0, *(rng.randrange(max(node - 4, 0), node) for node in range(1, SIZE))]
        probs = [1.0]
        for parent in parents[1:]:
            probs.append(probs[parent] * rng.choice([1, 0.75, 0.5, 0.25, 0]))
        depths = [len(lineage(parents, node)) for node in range(SIZE)]
        trees.append((range(SIZE), parents, depths, probs))
    token_ids, parents, depths, probs = map(torch.tensor, zip(*trees, strict=True))
    indices = torch.stack([token_ids, parents, depths, 0 * depths])
    return Tree(indices, probs.float(), int(depths.max()), [SIZE - 1] * 3)


@pytest.mark.parametrize("size", range(1, SIZE + 1))
def test_best_keeps_the_subtree_with_the_most_expected_tokens(size):
    for seed in range(20):
        whole = random_trees(Random(seed))
        best = whole.best(OPS, size)
        assert best.indices[DEPTHS].max() <= best.max_depth
        for row, kept in enumerate(best.indices[TOKEN_IDS].tolist()):
            parents, probs = whole.indices[PARENTS][row].tolist(), whole.probs[row].tolist()
            subtrees = {
                nodes: sum(probs[node] for node in nodes)
                for nodes in combinations(range(SIZE), size)
                if all(parents[node] in nodes for node in nodes)
            }
            assert subtrees[tuple(sorted(kept))] == max(subtrees.values())
            assert all(
                parent < node for node, parent in enumerate(best.indices[PARENTS][row]) if node
            )
            assert [kept[new] for new in best.indices[PARENTS][row]] == [
                parents[node] for node in kept
            ]
            assert torch.equal(best.indices[DEPTHS][row], whole.indices[DEPTHS][row, kept])
            assert torch.equal(best.probs[row], whole.probs[row, kept])


@pytest.mark.parametrize("size", [2, 5, SIZE])
def test_rows_give_each_node_the_slots_of_its_path(size):
    for seed in range(20):
        rng = Random(seed)
        tree = random_trees(rng).best(OPS, size)
        slots = torch.tensor(rng.sample(range(1, 100), 3 * (size - 1))).view(3, -1)
        rows = node_rows(OPS, tree.indices, tree.max_depth, slots)
        assert torch.equal(rows.token_ids, tree.indices[TOKEN_IDS][:, 1:])
        assert torch.equal(rows.slots, slots)
        for request, node in product(range(3), range(1, size)):
            path = [
                slots[request, n - 1]
                for n in lineage(tree.indices[PARENTS][request].tolist(), node)
            ]
            assert rows.depths[request, node - 1] == len(path)
            assert rows.paths[request, node - 1, : len(path)].tolist() == path


def test_within_gives_the_largest_shape_that_fits():
    for steps, topk, nodes, room in product(range(6), range(1, 5), range(1, 12), range(18)):
        fitting = [
            (depth, drafts)
            for depth, drafts in product(range(1, steps + 1), range(nodes))
            # The first pass gives topk candidates. Each other one takes topk slots and gives topk².
            if depth <= drafts <= min(room, topk + (depth - 1) * topk**2)
            and (depth - 1) * topk <= room
        ]
        depth, drafts = max(fitting, default=(0, 0))
        cut = TreeShape(steps, topk, nodes).within(room)
        assert cut == (depth, topk, 1 + drafts)
        assert cut.spare_slots <= room
        assert cut.within(cut.spare_slots) == cut


def test_walk_follows_the_longest_path_that_spells_the_targets_text():
    rng, depths_reached = Random(0), set()
    for _ in range(300):
        spellings, token_ids, parents = [()], [0], [0]
        for _ in range(rng.randrange(30)):
            parent, token = rng.randrange(len(parents)), rng.randrange(2)
            if (spelling := (*spellings[parent], token)) not in spellings:
                spellings.append(spelling)
                token_ids.append(token)
                parents.append(parent)
        text = tuple(rng.choices(range(2), k=31))

        def draw(node, tokens, spellings=spellings, text=text):
            assert tuple(tokens) == spellings[node]
            return text[len(tokens)]

        depth = max(length for length in range(31) if text[:length] in spellings)
        path = [spellings.index(text[: length + 1]) for length in range(depth)]
        assert walk(token_ids, parents, [*map(len, spellings)], draw) == (
            [*text[: depth + 1]],
            path,
        )
        depths_reached.add(depth)
    assert depths_reached >= {0, 1, 2, 3, 4}


@pytest.mark.parametrize(
    ("drawn", "expected"),
    [([NO_TOKEN], ([], [])), ([5, NO_TOKEN], ([5], [])), ([5, 6, NO_TOKEN], ([5, 6], [1]))],
)
def test_walk_keeps_what_came_before_unusable_logits(drawn, expected):
    assert walk([0, 5, 6], [0, 0, 1], [0, 1, 2], lambda node, _: drawn[node]) == expected


def test_walk_accepts_no_node_that_was_computed_at_another_position():
    assert walk([0, 5], [0, 0], [0, 2], lambda node, _: 5 + node) == ([5], [])


def spellings(tree, row):
    """Each node's tokens from the root down, with its probability."""
    tokens, parents, probs = (
        x[row].tolist() for x in (tree.indices[TOKEN_IDS], tree.indices[PARENTS], tree.probs)
    )
    return [
        (tuple(tokens[step] for step in lineage(parents, node)), prob)
        for node, prob in enumerate(probs)
        if prob >= 0
    ]


def random_host_tree(rng, origin):
    """Over so few tokens that two of them share paths."""
    tree = HostTree.root()
    for _ in range(rng.randrange(14)):
        parent, token = rng.randrange(len(tree)), rng.randrange(3)
        if (parent, token) not in zip(tree.parents[1:], tree.token_ids[1:], strict=True):
            tree.add(token, parent, tree.probs[parent] * rng.choice([1, 0.75, 0.3]), origin)
    return tree


def merged_by_hand(first, second):
    """Of two dicts from paths to probabilities."""
    merged, expanded = {(): 1}, {path[:-1] for path in first if path}
    for path in sorted(first.keys() | second.keys(), key=len)[1:]:
        own, other = (it[path] / it[path[:-1]] if path in it else 0 for it in (first, second))
        is_overruled = path not in first and path[:-1] in expanded
        merged[path] = merged[path[:-1]] * max(own, other * (0.3 if is_overruled else 1))
    return merged


def test_whole_trees_merge_into_one_with_each_path_once():
    rng, shared_depths, device = Random(0), set(), open_device("cpu")
    for _ in range(100):
        origins = Origin.MODEL, Origin.NGRAM, Origin.PREDICTION
        trees = [Tree.upload(device, [random_host_tree(rng, it) for _ in "abc"]) for it in origins]
        merged = reduce(merge, trees)
        for row in range(3):
            own, after = [dict(spellings(tree, row)) for tree in trees], spellings(merged, row)
            assert dict(after) == pytest.approx(reduce(merged_by_hand, own))
            assert len(dict(after)) == len(after) > merged.min_drafts[row]
            assert spellings(merged.best(OPS, len(after)), row) == sorted(
                after, key=lambda it: -it[1]
            )
            found_by = merged.indices[ORIGINS][row][merged.probs[row] >= 0].tolist()
            for (path, _), origin in zip(after[1:], found_by[1:], strict=True):
                assert origin == origins[next(i for i in (2, 0, 1) if path in own[i])]
            shared_depths.update(map(len, own[0].keys() & own[1].keys()))
    assert shared_depths >= {1, 2, 3}


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
