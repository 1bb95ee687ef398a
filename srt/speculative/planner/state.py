"""What a part has learned, as named arrays of fixed shapes. They hold nothing of any text."""

from collections.abc import Mapping

import numpy as np

State = dict[str, np.ndarray]


def join_states(parts: Mapping[str, State]) -> State:
    return {f"{part}.{name}": it for part, state in parts.items() for name, it in state.items()}


def part_of(state: State, part: str) -> State:
    prefix = f"{part}."
    return {name.removeprefix(prefix): it for name, it in state.items() if name.startswith(prefix)}
