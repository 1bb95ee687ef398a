"""C++ kernels for the CPU, built once for each instruction set and chosen at run time."""

import os
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from srt.errors import LaunchError

ISA_VARIABLE = "ALULA_CPU_ISA"


def supported_instruction_sets() -> list[str]:
    """Those that this CPU can run and the compiler could build, fastest first."""
    names: list[str] = _load("portable").supported_instruction_sets()
    return [name for name in names if find_spec(f"{__name__}._{name}")]


def chosen_instruction_set() -> str:
    supported = supported_instruction_sets()
    name = os.environ.get(ISA_VARIABLE) or supported[0]
    if name not in supported:
        raise LaunchError(f"{ISA_VARIABLE} is {name}, and this CPU runs {', '.join(supported)}.")
    return name


def load_native_module() -> ModuleType:
    return _load(chosen_instruction_set())


def instruction_set_of(native: ModuleType) -> str:
    return native.__name__.removeprefix(f"{__name__}._")


def slower_modules(native: ModuleType) -> Iterator[ModuleType]:
    """Those of the instruction sets after this one's."""
    supported = supported_instruction_sets()
    return map(_load, supported[supported.index(instruction_set_of(native)) + 1 :])


def _load(instruction_set: str) -> ModuleType:
    try:
        return import_module(f"{__name__}._{instruction_set}")
    except ImportError as error:
        raise LaunchError(
            f"The CPU kernels cannot be loaded ({error}). Build them with `scripts/serve` or "
            "`pip install -e .`, or use the slow --attention-backend torch_native."
        ) from error
