"""Turns a draft's logits into its guesses at the target's next token.

A sampled token is the best of the target's logits plus noise that is known in advance. A draft
that adds the same noise guesses that very token, and not just a likely one. This is lossless since
a draft is accepted only if it equals the target's own draw.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from srt.backends.correction_ops import CorrectionOps
from srt.backends.noise import gumbel_noise_of, noise_keys

# A draft's first choice is the target's more often than the draft's own probability says.
SCORE_TEMPERATURE = 0.6
NOISY_TOKENS = 64  # of the draft's likeliest; noise for a whole vocabulary would cost a step


class Noise(NamedTuple):
    """Arrays on the host, and tensors once they are staged."""

    temperatures: Any  # [requests]
    seeds: Any  # [requests, 1]
    indices: Any  # [requests, steps], in the answer


class DraftSampler:
    def __init__(
        self,
        ops: CorrectionOps,
        token_map: Tensor | None,
        noise: Noise | None,
        noise_ids: Tensor | None = None,
    ) -> None:
        """noise: staged, or None if all requests are greedy
        noise_ids: with another tokenizer, the target's id for each of the draft's, or -1
        """
        self._ops, self._token_map, self._noise_ids = ops, token_map, noise_ids
        self._temperatures: Tensor | None = noise.temperatures if noise else None
        if noise:
            self._keys = noise_keys(noise.seeds, noise.indices)  # [2, requests, steps]

    def best(self, logits: Tensor, topk: int, depth: int) -> tuple[Tensor, Tensor]:
        """Scores and token ids, [rows, topk], from [requests * leaves, vocabulary]."""
        if self._temperatures is None:
            return self._likeliest(logits, topk)
        probs, token_ids = self._likeliest(logits, max(min(NOISY_TOKENS, logits.shape[1]), topk))
        keys = self._keys[:, :, depth - 1, None]
        by_request = token_ids.view(len(self._temperatures), -1)
        if self._noise_ids is None:
            noise = gumbel_noise_of(keys, by_request)
        else:
            target_ids = self._noise_ids[by_request]
            noise = gumbel_noise_of(keys, target_ids.clamp(min=0))
            noise = noise.where(target_ids >= 0, np.euler_gamma)  # its mean
        noise = noise * self._temperatures[:, None]
        # (logits + temperature * noise) / SCORE_TEMPERATURE, but for a constant
        noisy = (probs + 1e-38).log() + noise.view_as(probs) / SCORE_TEMPERATURE
        scores, best = noisy.softmax(1).topk(topk)
        return scores, torch.gather(token_ids, 1, best)

    def _likeliest(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        probs, token_ids = self._ops.top_tokens(logits, count, SCORE_TEMPERATURE)
        return probs, token_ids if self._token_map is None else self._token_map[token_ids]
