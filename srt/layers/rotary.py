"""The table of rotary position embeddings."""

import math

import torch
from torch import Tensor


def rotary_frequencies(head_size: int, theta: float) -> Tensor:
    return 1 / theta ** (torch.arange(0, head_size, 2).float() / head_size)


def stretch_like_llama3(
    frequencies: Tensor, factor: float, low_turns: float, high_turns: float, trained_length: int
) -> Tensor:
    """Slow down by `factor` the waves that make few turns over the length trained on."""
    turns = trained_length * frequencies / (2 * math.pi)
    kept = ((turns - low_turns) / (high_turns - low_turns)).clamp(0, 1)
    return frequencies * (kept + (1 - kept) / factor)


def stretch_like_yarn(
    frequencies: Tensor,
    factor: float,
    low_turns: float,
    high_turns: float,
    trained_length: int,
    whole_ends: bool,
) -> Tensor:
    """The same idea, but the blend is linear in a wave's index. `whole_ends` rounds it outwards."""
    log_step = math.log(frequencies[0] / frequencies[-1]) / (len(frequencies) - 1)

    def index_of(turns: float) -> float:
        return math.log(trained_length / (2 * math.pi * turns)) / log_step

    first, last = index_of(high_turns), index_of(low_turns)
    if whole_ends:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(frequencies) - 1)
    slowed = ((torch.arange(len(frequencies)) - first) / (last - first or 1e-3)).clamp(0, 1)
    return frequencies * (1 - slowed + slowed / factor)


def rotation_table(frequencies: Tensor, positions: int) -> Tensor:
    """[positions, head_size]: cosines, then sines."""
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)
