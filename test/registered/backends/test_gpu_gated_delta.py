"""The GPU backends' Gated DeltaNet, on the CPU kernel's cases and on a large tree."""

from dataclasses import replace
from functools import cache
from random import Random

import pytest
import torch

from support.backends import GPU_BACKENDS, load_backend
from support.ci_register import (
    TEST_DEVICE,
    register_cpu_ci,
    register_cuda_ci,
    register_xpu_ci,
    run_file,
)
from support.gated_delta import (
    SHAPES,
    Layer,
    Request,
    Row,
    check_against_float64,
    check_bits_of_one_prompt,
    check_nan_reaches_only_its_descendants,
    small_pass,
)
from support.oracle import assert_rows_close

register_cpu_ci(est_time=25, suite="nightly-cpu", nightly=True)
register_xpu_ci(est_time=60, suite="stage-a-test-1-gpu-xpu")
register_cuda_ci(est_time=90, suite="base-b-test-1-gpu-small")

pytestmark = pytest.mark.usefixtures("dirty_scratch")

CASES = [*zip(SHAPES, ["float32", "float32", "bfloat16"], strict=True)]
if TEST_DEVICE != "cpu":
    CASES += [((16, 48, 128, 128, 4), dtype) for dtype in ("float16", "bfloat16")]
every_case = pytest.mark.parametrize(("shape", "dtype"), CASES, ids=str)
# A CPU only emulates these kernels, and slowly.
PASSES, STRIDE = (4, 9) if TEST_DEVICE == "cpu" else (8, 1)

cached_backend = cache(load_backend)


@pytest.fixture(params=GPU_BACKENDS)
def make_layer(request):
    def make(shape=SHAPES[0], dtype="float32"):
        return Layer(cached_backend(request.param, getattr(torch, dtype), True).ops, shape)

    return make


@every_case
def test_against_float64(make_layer, shape, dtype):
    check_against_float64(make_layer(shape, dtype), PASSES, stride=1)


@pytest.mark.parametrize("shape", [shape for shape in dict(CASES) if shape[2] == 128], ids=str)
def test_a_row_has_the_bits_of_its_history_as_one_prompt(make_layer, shape):
    check_bits_of_one_prompt(make_layer(shape), 1, PASSES, STRIDE)


def test_nan_reaches_only_its_descendants(make_layer):
    check_nan_reaches_only_its_descendants(make_layer(), PASSES)


def test_a_large_tree_on_a_long_fold(make_layer):
    layer, rng, trunk = make_layer(), Random(0), [*range(1, 70)]
    layer.run(layer.layout([(Request(trunk), [Row(trunk[:end]) for end in trunk])]))
    histories = [trunk]
    for slot in range(100, 140):
        histories.append([*rng.choice(histories[-12:]), slot])
    out = layer.run(layer.layout([(Request(trunk), [*map(Row, histories[1:])])]))
    expected = torch.stack([*map(layer.in_float64, histories[1:])])
    assert_rows_close(out[:-1], expected, torch.float32)


def test_a_pass_can_be_run_twice(make_layer):
    layer = make_layer()
    layout = small_pass(layer)
    once = [tensor.clone() for tensor in (layer.run(layout), *layer.cache)]
    torch.testing.assert_close(
        [layer.run(layout), *layer.cache], once, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, under Triton's interpreter
@pytest.mark.parametrize("wild", [-(2**40), 2**40])
def test_wild_indices_stay_inside_the_tensors(make_layer, wild):
    """A kernel on a GPU cannot raise, and a fault there can take the desktop with it."""
    layer = make_layer()
    layout = small_pass(layer)
    expected = layer.run(layout)
    for tensor in [*vars(layout).values(), *vars(layout.states).values(), layer.cache.input_rows]:
        if isinstance(tensor, torch.Tensor):
            inputs, before = (layer.qkvz[layout.slots], layer.ba[layout.slots]), tensor.clone()
            tensor.fill_(wild)
            layer.ops.gated_delta(*inputs, layer.weights, 1e-6, layer.cache, layout)
            tensor.copy_(before)
    assert torch.equal(layer.run(small_pass(layer)), expected)


def test_bad_shapes(make_layer):
    with pytest.raises(ValueError, match="whole number of value heads"):
        make_layer((2, 3, 16, 16, 4)).as_prompt([1])
    layer = make_layer()
    layout = small_pass(layer)
    with pytest.raises(ValueError, match=r"^saves "):
        layer.run(replace(layout, states=replace(layout.states, saves=layout.states.saves[:3])))
    layer.cache = layer.cache._replace(windows=layer.cache.windows[:9])
    with pytest.raises(ValueError, match=r"^windows "):
        layer.run(layout)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
