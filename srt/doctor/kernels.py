"""The launch's checks, with a line for each op, and for more kinds of model than one."""

from collections.abc import Iterator, Sequence
from itertools import product

from srt.backends.base import AttentionBackend
from srt.doctor.messages import Event, Finding, Job, Started
from srt.doctor.products import FORMATS
from srt.doctor.stand_in import OTHER_LAYERS
from srt.model_executor.device import Device
from srt.model_executor.kernel_checks.base import Check
from srt.model_executor.kernel_checks.launch import model_checks
from srt.model_executor.kernel_checks.products import MatrixFormat, experts_check, product_checks
from srt.weights.layouts import GGUF_LAYOUTS, fp8_layout
from srt.weights.quantizers import SCHEMES

_FORMATS = [MatrixFormat(), *map(MatrixFormat, SCHEMES), MatrixFormat(stored=FORMATS["AWQ"])]
# Experts use the same products, so these are not checked again there.
_FILES_FORMATS = [
    MatrixFormat(stored=layout)
    for layout in (*dict.fromkeys(GGUF_LAYOUTS.values()), fp8_layout(128))
]


def check_kernels(job: Job, backend: AttentionBackend, device: Device) -> Iterator[Event]:
    ops, models = backend.ops, [job.model, OTHER_LAYERS] if job.stand_in else [job.model]
    mixtures = dict.fromkeys(part for model in models for part in model.mixtures)
    checks = [check for it in _FORMATS + _FILES_FORMATS for check in product_checks(ops, it)]
    checks += model_checks(backend, models, job.model.max_positions)
    checks += [experts_check(ops, *pair) for pair in product(_FORMATS, mixtures)]
    for op in dict.fromkeys(check.op for check in checks if check.op not in job.skip):
        yield Started(op)
        own = [check for check in checks if check.op == op]
        error, limit = _worst(own, device)
        if error <= limit:
            yield Finding(op, "ok", f"error {error:.1e}")
            continue
        detail = f"wrong: error {error:.1e}, limit {limit:.1e}"
        if ops.fall_back(op):
            error, limit = _worst(own, device)
            verdict = "is right, and a server uses that" if error <= limit else "is wrong too"
            detail += f"\nits {ops.fallback_name} {verdict}"
        yield Finding(op, "failed", detail)


def _worst(checks: Sequence[Check], device: Device) -> tuple[float, float]:
    """The error that is nearest to its limit or furthest past it, and that limit."""
    results = [(check.run(), check.limit) for check in checks]
    device.synchronize()
    return max(results, key=lambda result: result[0] / result[1])
