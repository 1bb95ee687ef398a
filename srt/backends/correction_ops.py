"""The ops that correct a draft's logits, in plain PyTorch.

A GPU replays them in a graph. A CPU would pay for each of their many small calls, and has kernels.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

FADING = 0.8  # of remembered probabilities, in a round
_HIGH_FLOOR, _LOW_FLOOR = 1e-2, 1e-4  # a probability far below a floor counts as none


class Followers(NamedTuple):
    """The likeliest tokens after some nodes. Each is [..., followers]."""

    probs: Tensor
    token_ids: Tensor


class Rejected(NamedTuple):
    """The nodes that each request had rejected, and how the target would change what follows."""

    token_ids: Tensor  # [requests, nodes], -1 for none
    followers: Tensor  # [requests, nodes, followers]. One that is no column counts for nothing
    changes: Tensor  # to the logits of the followers

    def changes_for(self, leaf_ids: Tensor) -> Tensor:
        """[requests, leaves, nodes * followers]: the mean over the nodes with a leaf's token."""
        is_same = leaf_ids[:, :, None] == self.token_ids[:, None]  # [requests, leaves, nodes]
        weights = is_same / is_same.sum(2, keepdim=True).clamp_(min=1)
        return (weights[:, :, :, None] * self.changes[:, None]).flatten(2)


class Noted(NamedTuple):
    """Room for the nodes whose children a draft scores: the root, then each pass's leaves."""

    first_depth: int  # of the children whose parents are noted
    leaves: Tensor  # [requests, any, 2]: a token and its depth
    followers: Followers  # [requests, the same, any], as the draft had them before any correction


class Correction(NamedTuple):
    """What a round adds to a draft's logits."""

    pairs: Tensor  # from `recall`, like `recalled`
    factors: Tensor  # [depths, 2], on the pairs. The last are for all deeper children too
    recalled: Tensor
    rejected: Rejected
    share: Tensor  # [1], of its changes
    noted: Noted


def paired_logits(target: Tensor, own: Tensor) -> Tensor:
    """[..., 2, tokens], where either may hold -inf for tokens that it does not score. There it
    takes the other's log-probability, so that the two do not differ."""
    pairs = torch.stack([target, own], -2).log_softmax(-1)
    return pairs.where(pairs > -torch.inf, pairs.flip(-2)).nan_to_num_(0, neginf=-100)


def recall_terms(logits: Tensor, probs: Tensor, remembered: Tensor) -> Tensor:
    """What the `recall` factors weigh: [..., 5, 2, tokens], from three times [..., 2, tokens].

    Each pair is the target's and the draft's. `logits` and `probs` are for the last token, and
    `remembered` is the fading sum of such probs over the answer's rounds.
    """
    return torch.stack([logits, *_floored_logs(probs, remembered)], -3)


class CorrectionOps:
    def top_tokens(self, logits: Tensor, count: int, temperature: float) -> tuple[Tensor, Tensor]:
        """Each row's likeliest tokens, best first: (float32 probabilities, ids), [rows, count]."""
        probs, token_ids = torch.softmax(logits.float() / temperature, dim=-1).topk(count)
        return probs, token_ids

    def recall(
        self,
        own_logits: Tensor,
        last_logits: Tensor,
        remembered: Tensor,
        rows: Tensor,
        factors: Tensor,
        has_gaps: bool,
    ) -> tuple[Tensor, Tensor]:
        """Both models' logits for the last token, [requests, 2, width], and the sum of the weighted
        `recall_terms`, [requests, width]. Row 1 + i of `remembered` becomes request i's.

        own_logits: [requests, width]
        last_logits, remembered: [any, at least width], the target's; and [any, 2, the same]
        rows: [2, requests], in those two. Row 0 holds zeros, and then `own_logits` do not count
        factors: [5, 2]
        has_gaps: whether to take `paired_logits`
        """
        (last_rows, remembered_rows), width = rows, own_logits.shape[1]
        own = own_logits.float().where(last_rows[:, None] != 0, 0)
        target = last_logits[:, :width].index_select(0, last_rows)
        pairs = paired_logits(target, own) if has_gaps else torch.stack([target, own], 1)
        probs, kept = pairs.softmax(2), remembered[:, :, :width]
        earlier = kept.index_select(0, remembered_rows)
        sums = torch.add(probs, earlier, alpha=FADING, out=kept[1 : 1 + len(own)])
        total = pairs * factors[0, :, None]
        for term, on_term in zip(_floored_logs(probs, sums), factors[1:, :, None], strict=True):
            total.addcmul_(term, on_term)
        return pairs, total.sum(1)

    def weigh_rejected(
        self, nodes: Tensor, target: Followers, rows: Tensor, leaves: Tensor, own: Followers
    ) -> Rejected:
        """A node's followers are the target's, which rise, and then the draft's, which fall.

        nodes: [requests, nodes, 3]: a token, its depth or 0 for no node, and its row in `target`
        rows: [requests], in `leaves` and `own`
        leaves: [any, leaves, 2]: the token and depth of each node that the draft expanded
        """
        token_ids, depths, at = nodes.unbind(2)
        was_expanded, leaf = (nodes[:, :, None, :2] == leaves[rows, None]).all(3).float().max(2)
        own_at = rows[:, None], leaf
        own_changes = -was_expanded[:, :, None] * _lifts(own.probs[own_at])
        return Rejected(
            token_ids.where(depths > 0, -1),
            torch.cat([target.token_ids[at], own.token_ids[own_at]], 2),
            torch.cat([_lifts(target.probs[at]), own_changes], 2),
        )

    def correct_logits(
        self, logits: Tensor, correction: Correction, leaf_ids: Tensor, depth: int
    ) -> Tensor:
        """logits + factors @ pairs + recalled + share * changes. It may overwrite `logits`.

        logits: [requests * leaves, width], of the children at `depth`, from 1
        leaf_ids: [requests, leaves], their parents' tokens
        """
        pairs, by_depth, recalled, rejected, share, noted = correction
        if depth >= noted.first_depth:
            self._note(logits, noted, leaf_ids, depth)
        factors = by_depth[min(depth, len(by_depth)) - 1]
        change = (pairs[:, 0] * factors[0]).addcmul_(pairs[:, 1], factors[1]).add_(recalled)
        corrected = logits.unflatten(0, leaf_ids.shape) + change[:, None]
        followers = rejected.followers.flatten(1)[:, None]
        columns = followers.clamp(0, logits.shape[1] - 1)
        added = rejected.changes_for(leaf_ids) * (share * (columns == followers))
        return corrected.scatter_add_(2, columns.expand_as(added), added).flatten(0, 1)

    def _note(self, logits: Tensor, noted: Noted, leaf_ids: Tensor, depth: int) -> None:
        first = 0 if depth == 1 else 1 + (depth - 2) * leaf_ids.shape[1]
        places = slice(first, first + leaf_ids.shape[1])
        tokens, depths = noted.leaves[:, places].unbind(2)
        if not (count := tokens.shape[1]):
            return
        tokens.copy_(leaf_ids[:, :count])
        depths.fill_(depth - 1)
        found = self.top_tokens(logits, noted.followers.probs.shape[2], 1)
        for kept, new in zip(noted.followers, found, strict=True):
            kept[:, places].copy_(new.unflatten(0, leaf_ids.shape)[:, :count])


def _floored_logs(*probs: Tensor) -> Iterator[Tensor]:
    return ((it + floor).log_() for it in probs for floor in (_HIGH_FLOOR, _LOW_FLOOR))


def _lifts(probs: Tensor) -> Tensor:
    """Log-probabilities above the floor."""
    return (probs.nan_to_num(0) / _HIGH_FLOOR).log1p_()
