"""Runs the checks before a server relies on a kernel, and falls back where that helps."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from threading import Thread
from typing import TypeVar

import torch

from srt.backends.base import AttentionBackend
from srt.backends.reference import Ops
from srt.errors import LaunchError
from srt.layers.experts import Experts
from srt.model_executor.kernel_checks.base import Check
from srt.model_executor.kernel_checks.mixers import attention_checks, gated_delta_check
from srt.model_executor.kernel_checks.products import MatrixFormat, experts_check, product_checks
from srt.model_executor.kernel_checks.rowwise import rowwise_checks
from srt.models.config import ModelConfig
from srt.weights.quantized import HostMatrix

logger = logging.getLogger(__name__)

T = TypeVar("T")

_TIMEOUT_SECONDS = 300.0  # a first launch compiles a check's kernels within this time


def model_checks(
    backend: AttentionBackend, models: Sequence[ModelConfig], longest: int
) -> Iterator[Check]:
    """All but those of packed matrices. Raises LaunchError if a model's heads have no kernel."""
    attentions = dict.fromkeys(part for model in models for part in model.attentions)
    for part in attentions:
        backend.check_heads(part.num_heads, part.num_kv_heads, part.head_size)
    for model in models:
        yield from rowwise_checks(backend.ops, model)
    for part in attentions:
        yield from attention_checks(backend, part, longest)
    for recurrence in dict.fromkeys(part for model in models for part in model.recurrences):
        yield gated_delta_check(backend.ops, recurrence)


@contextmanager
def checked_loading(
    name: str,
    backend: AttentionBackend,
    models: Sequence[ModelConfig],
    context_length: int,
    timeout: float = _TIMEOUT_SECONDS,
) -> Iterator[None]:
    """Checks the kernels for these models. Only their files show which formats they have, so each
    of those is checked within the block, as its first matrix is loaded.

    Raises LaunchError if a kernel is wrong, fails or hangs, and falling back does not help.
    """
    mixtures = [*dict.fromkeys(part for model in models for part in model.mixtures)]
    checker = _Checker(name, backend.ops, mixtures, timeout)
    checker.run(model_checks(backend, models, context_length))
    checker.check_format(MatrixFormat(), is_expert=False)
    backend.before_packing = checker.check_matrix
    try:
        yield
    finally:
        backend.before_packing = None


class _Checker:
    def __init__(self, name: str, ops: Ops, mixtures: list[Experts], timeout: float) -> None:
        self._name, self._ops, self._mixtures, self._timeout = name, ops, mixtures, timeout
        self._seen: set[tuple[MatrixFormat, bool]] = set()
        self._passed: list[Check] = []

    def check_matrix(self, matrix: HostMatrix, quantization: str | None, is_expert: bool) -> None:
        self.check_format(MatrixFormat.of(matrix, quantization), is_expert)

    def check_format(self, format: MatrixFormat, is_expert: bool) -> None:
        if (format, is_expert) in self._seen:
            return
        self._seen.add((format, is_expert))
        if is_expert:
            self.run(experts_check(self._ops, format, part) for part in self._mixtures)
        else:
            self.run(product_checks(self._ops, format))

    def run(self, checks: Iterable[Check]) -> None:
        ops, pending = self._ops, [*checks]
        while pending:
            check = pending.pop(0)
            outcome = run_on_thread(check.run, ops.device)
            has_ended = bool(wait([outcome], self._timeout).done)
            if not has_ended:
                fault = f"did not finish in {self._timeout:g} s"
            elif (error := outcome.exception()) is not None:
                fault = f"failed ({type(error).__name__}: {error})"
            elif outcome.result() > (limit := check.limit):
                fault = f"gave wrong results (error {outcome.result():.2g}, limit {limit:.2g})"
            else:
                self._passed.append(check)
                continue
            problem = f"The {self._name} backend's {check.op} kernel {fault} on {ops.device}"
            report = "`alula doctor` checks them all, and writes a report for a bug."
            if not (has_ended and ops.fall_back(check.op)):
                raise LaunchError(
                    f"{problem}. Update the device's driver, or choose another "
                    f"--attention-backend. {report}"
                )
            logger.warning(
                "%s. Going on with its %s, which is slower. %s", problem, ops.fallback_name, report
            )
            # Ops may share kernels, so what has passed may now run on others.
            pending, self._passed = [check, *self._passed, *pending], []


def run_on_thread(call: Callable[[], T], device: torch.device) -> Future[T]:
    """On a daemon thread: an executor would wait for a hung kernel when the process exits."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            torch.get_device_module(device).set_device(device)  # kernels launch on a thread's own
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    Thread(target=run, name="kernel-check", daemon=True).start()
    return outcome
