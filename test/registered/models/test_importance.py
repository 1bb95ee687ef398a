"""Rounding to 4 bits with knowledge of which inputs are large."""

import gc
import weakref

import pytest
import torch
from safetensors.torch import load_file

from srt.backends.cpu.memory import WeightArena
from srt.models import importance
from srt.models.importance import input_importance
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess
from support.logits import TOKENS, error_of, logits_of
from support.tiny_models import edit_tensors, load_reference, write_model

register_cpu_ci(est_time=3, suite="base-a-test-cpu")


def test_importance_is_relative_to_the_group_and_always_usable():
    x = torch.ones(4, 100)
    x[:, 3], x[0, 5], x[:, 32:64], x[:, 64:] = 3, torch.inf, 0, 1000
    expected = torch.full((100,), 2.0)
    expected[3], expected[5], expected[32:64] = 10, 256, 1
    assert torch.equal(input_importance(x, 32), expected)


@pytest.mark.parametrize("backend", ["cpu", "torch_native"])
def test_a_model_with_large_inputs_errs_less(tmp_path, monkeypatch, backend):
    model = write_model(tmp_path)
    tensors = load_file(model / "model.safetensors")
    norm_weights = {
        name: norm_weight / 5
        for name, norm_weight in tensors.items()
        if name.endswith("layernorm.weight")
    }
    for norm_weight in norm_weights.values():
        norm_weight[7::32] = 3
    edit_tensors(model, norm_weights)
    expected = logits_of(load_reference(model), TOKENS)
    informed = error_of(model, expected, backend, quantization="sym_int4")
    monkeypatch.setattr(importance, "_MAX_IMPORTANCE", 1)
    assert informed < 0.85 * error_of(model, expected, backend, quantization="sym_int4")


def test_the_probes_weights_are_freed_layer_by_layer(tmp_path, monkeypatch):
    arenas, counts, allocate = weakref.WeakSet(), [], WeightArena.allocate

    def counted(arena, *arguments):
        arenas.add(arena)
        counts.append(len(arenas))
        return allocate(arena, *arguments)

    monkeypatch.setattr(WeightArena, "allocate", counted)
    model = write_model(tmp_path, num_hidden_layers=4)
    gc.disable()  # it comes too late for a large model
    try:
        InProcess(model, quantization="sym_int4", max_total_tokens=64)
    finally:
        gc.enable()
    assert max(counts) == 2  # the model's, and one layer's


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
