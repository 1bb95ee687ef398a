"""What is decided before a weight is read: the flags, the memory plan and the link's verdict."""

import json
import re
from dataclasses import replace
from unittest.mock import Mock

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file

from srt.args.parser import parse_flags
from srt.args.server_args import ServerArgs
from srt.backends.intel_xpu.panels import Panels
from srt.distributed.link import report_link
from srt.distributed.ranks import open_own_device
from srt.distributed.topology import check_topology, meeting_address
from srt.errors import LaunchError
from srt.layers.rope_tables import rotation_bytes
from srt.managers.messages import WorkerConfig
from srt.managers.worker.memory_advice import find_cures
from srt.managers.worker.memory_plan import Memory, MemoryPlan
from srt.model_executor.device import DRIVER_RESERVE, GIB, Xpu
from srt.models.config import load_model_config
from srt.models.decoder import open_checkpoint
from srt.models.heads.correction_factors import correction_bytes
from srt.models.mtp_weights import MtpWeights
from srt.models.shard import Shard, check_divides
from srt.speculative.drafters.model.source import DraftSource, find_draft
from support.assistant_reference import write_assistant
from support.ci_register import register_cpu_ci, run_file
from support.paths import ROOT
from support.quantized_models import (
    awq,
    gptq,
    rounding_with,
    write_hollow_awq,
    write_quantized_copy,
)
from support.split_models import write_target
from support.tiny_models import GEMMA4, write_model

register_cpu_ci(est_time=6, suite="base-a-test-cpu")

SCALING = ROOT / "docs/scaling.md"
ARC = Memory(16 * GIB, 15 * GIB, Xpu.kv_share, is_gpu=True, backend=Xpu.backends[0])
QWEN = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
QWEN_32B = QWEN | {
    "hidden_size": 5120,
    "intermediate_size": 27648,
    "num_hidden_layers": 64,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "vocab_size": 152064,
}
QWEN_HALF_B = QWEN | {
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
HYBRID_27B = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_value_heads": 48,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "mtp_num_hidden_layers": 1,
    "dtype": "bfloat16",
}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}


@pytest.fixture
def config_of(tmp_path_factory):
    def config_of(settings):
        folder = tmp_path_factory.mktemp("config")
        (folder / "config.json").write_text(json.dumps(settings))
        save_file({}, folder / "model.safetensors")
        config = load_model_config(str(folder))
        if config.quantized:
            write_hollow_awq(config)
        return config

    return config_of


def plan_for(flags, target, draft=None, rank=0):
    args = parse_flags(["--model-path", "m", *flags.split()])
    return MemoryPlan(WorkerConfig(args, target, draft and DraftSource(draft)), ARC, rank)


@pytest.mark.parametrize(("flags", "stored"), [("", AWQ), ("--quantization sym_int4", {})])
def test_the_documented_plans_for_four_cards_are_the_computed_ones(flags, stored, config_of):
    target, draft = config_of(QWEN_32B | stored), config_of(QWEN_HALF_B)
    drafting = "--speculative-algorithm STANDALONE --speculative-draft-model-path d"
    assert plan_for(f"--tp 4 {flags} {drafting}", target, draft).describe() in SCALING.read_text()
    assert plan_for(f"--tp 4 {flags}", target, rank=1).describe() in SCALING.read_text()


def test_a_cpus_plan_counts_the_tables_of_rotations(config_of):
    target = config_of(QWEN_HALF_B | {"max_position_embeddings": 1 << 20})
    plan = plan_for("--mem-fraction-static 1", target)
    whole = replace(plan, memory=replace(ARC, is_gpu=False, backend="cpu"))
    assert "RoPE tables 256 MiB" in whole.describe()
    gained = whole.with_flags(context_length=1 << 19).tokens - whole.tokens
    assert gained == pytest.approx((128 << 20) / whole.slot, abs=1)


@pytest.mark.parametrize(("layout", "bits", "group_size"), [(awq, 4, 256), (gptq, 8, 128)])
def test_the_plan_counts_the_scales_that_an_arc_repeats(layout, bits, group_size, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
    settings = {"quant_method": layout.__name__, "bits": bits, "group_size": group_size}
    pack = rounding_with(layout, bits, group_size, symmetric=layout is gptq)
    source = write_target(tmp_path / "source", **sizes)
    target = load_model_config(str(write_quantized_copy(source, tmp_path, settings, pack)[0]))
    take, held = open_checkpoint(target).take, 0
    for matrix in (take(spec) for spec in target.weights() if spec.is_matrix):
        if isinstance(matrix, torch.Tensor):
            held += 2 * matrix.numel()
        else:
            panels = Panels.of_quantized(matrix, 16, torch.device("cpu"))
            held += panels.codes.nbytes + panels.scales.nbytes
    assert plan_for("", target).weights == held
    assert plan_for("--attention-backend triton", target).weights < held


def test_a_draft_is_planned_in_8_bits_where_that_is_faster(config_of):
    models = config_of(QWEN_32B), config_of(QWEN_HALF_B)
    flags = ("", "--attention-backend triton", "--attention-backend torch_native")
    sycl, triton, pytorch = (plan_for(it, *models).draft for it in flags)
    assert (sycl, triton) == (pytest.approx(pytorch * 8.25 / 16), pytorch)


@pytest.mark.parametrize("tied", [False, True])
def test_planned_weights_are_the_checkpoints(tied, tmp_path):
    folder = write_target(tmp_path, tie_word_embeddings=tied)
    tensors = load_file(folder / "model.safetensors").values()
    plan = plan_for("--dtype float32", load_model_config(str(folder)))
    assert plan.weights == sum(tensor.nbytes for tensor in tensors if tensor.dim() == 2)


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ("", "--tp-size 8"),
        ("", "--tp-size 2 --quantization sym_int4"),
        ("--tp 4", "--quantization sym_int8"),
        ("--tp 8 --dtype float32", "--dtype bfloat16"),
        ("--tp 8 --mem-fraction-static 0.5", "--mem-fraction-static 0.9"),
        ("--tp 8 --mem-fraction-static 0.5895", "--max-total-tokens"),  # room for under 512
        ("--tp 8 --max-total-tokens 1000000", "--max-total-tokens"),
    ],
)
def test_what_does_not_fit_is_refused_with_flags_that_make_it_fit(flags, cure, config_of):
    models = config_of(QWEN_32B), config_of(QWEN_HALF_B)
    with pytest.raises(LaunchError, match="does not fit") as refusal:
        plan_for(flags, *models).check()
    cures = cures_in(refusal.value)
    assert any(offered.startswith(cure) for offered in cures)
    for offered in cures:
        more, undrafted, _ = offered.partition(" and no draft")
        plan_for(f"{flags} {more}", *models[: 1 if undrafted else 2]).check()


def on_a_card_with(spare, plan):
    """Whose memory is that of the plan's weights, and `spare` bytes more."""
    size = plan.weights + spare
    return replace(plan, memory=replace(ARC, total=size, free=size))


def cures_in(text):
    return re.findall(r"(--[^;(]*) \(\d+ tokens\)", str(text).partition("would fit with")[2])


def test_int8_kv_is_offered_for_a_pool_or_a_context_that_does_not_fit(config_of, caplog):
    target = config_of(QWEN_HALF_B | {"max_position_embeddings": 2**17})

    def plan(flags):
        return on_a_card_with(2 * GIB, plan_for(f"--tp 2 {flags}", target))

    tokens = plan("").tokens * 3 // 2
    with pytest.raises(LaunchError) as refusal:
        plan(f"--max-total-tokens {tokens}").check()
    assert "--kv-cache-dtype int8" in cures_in(refusal.value)
    plan(f"--max-total-tokens {tokens} --kv-cache-dtype int8").check()
    assert not cures_in(caplog.text)
    plan(f"--context-length {tokens}").check()
    assert "--kv-cache-dtype int8" in cures_in(caplog.text)


def test_a_shorter_context_is_offered_where_it_frees_enough(config_of):
    target = config_of(QWEN_HALF_B | {"max_position_embeddings": 2**25})
    with pytest.raises(LaunchError) as refusal:
        on_a_card_with(2 * GIB, plan_for("", target)).check()
    assert "--context-length 32768" in cures_in(refusal.value)


def test_more_cards_are_not_offered_with_a_head_that_needs_all_the_kv(tmp_path):
    target = load_model_config(str(write_model(tmp_path / "target", **GEMMA4)))
    head = write_assistant(tmp_path / "head", GEMMA4)
    flags = f"--model-path m --speculative-algorithm EAGLE --speculative-draft-model-path {head}"
    args = parse_flags(flags.split())
    plan = MemoryPlan(WorkerConfig(args, target, find_draft(args, target)), ARC)
    spread = [str(cure) for cure in find_cures(plan, 512) if "tp_size" in cure.change]
    assert spread
    assert all("NGRAM and no draft" in cure for cure in spread)


def test_settings_are_joined_if_none_is_enough_alone(config_of):
    plan = plan_for("--max-total-tokens 500000", target := config_of(QWEN_HALF_B))
    both = plan.with_flags(quantization="sym_int8", kv_cache_dtype="int8")
    size = both.weights + 500_000 * both.slot + rotation_bytes(target.attentions, 32768)
    host = Memory(size, size, 0.5, is_gpu=False, backend="intel_xpu")
    with pytest.raises(LaunchError) as refusal:
        replace(plan, memory=host).check()
    assert cures_in(refusal.value)[1:] == ["--quantization sym_int8 --kv-cache-dtype int8"]


@pytest.mark.parametrize("spare_gib", [2.8, 3.6, 7.6])
def test_recurrent_states_give_way_to_the_tokens_asked_for(spare_gib, config_of):
    target = config_of(HYBRID_27B)

    def plan(flags):
        unsized = plan_for(f"--quantization sym_int4 --speculative-algorithm NGRAM {flags}", target)
        size = unsized.weights + int(spare_gib * GIB)
        return replace(unsized, memory=replace(ARC, total=size, free=size))

    default = plan("")
    default.check()
    assert f"limit running requests to {default.states.num_states // 2})" in default.describe()
    for tokens in (512, default.tokens):
        plan(f"--max-total-tokens {tokens}").check()
    with pytest.raises(LaunchError, match=f"with: --max-total-tokens {default.tokens} "):
        plan("--max-total-tokens 100000").check()


@pytest.mark.parametrize(
    ("stored", "flags", "card_gib"),
    [
        ({}, "--quantization sym_int4", 22.7),
        (AWQ, "--quantization sym_int4", 22.7),  # which rounds its 16-bit tables
        ({}, "--quantization sym_int4 --tp 2", 15.1),
        (AWQ, "--quantization sym_int4 --tp 2", 15.1),
    ],
)
def test_the_27b_hybrid_fits_with_its_head(stored, flags, card_gib, config_of, monkeypatch):
    """With 32,000 tokens and two running requests, in what drivers offer of 24 and of 16 GB."""
    monkeypatch.setattr(MtpWeights, "missing", lambda _: [])
    target = config_of(HYBRID_27B | stored)
    args = parse_flags(["--model-path", "m", "--speculative-algorithm", "MTP", *flags.split()])
    card = replace(ARC, total=int(card_gib * GIB), free=int(card_gib * GIB))
    plan = MemoryPlan(WorkerConfig(args, target, find_draft(args, target)), card)
    assert plan.slot == (78 if args.tp_size == 1 else 46) * 1024
    assert plan.tokens >= 32_000
    assert 2 <= plan.states.max_requests < args.max_running_requests
    parts = (plan.weights, plan.draft, plan.scratch, plan.graphs, DRIVER_RESERVE)
    parts += (correction_bytes(args.max_running_requests, target.vocab_size),)
    pools = plan.tokens * plan.slot + plan.states.size([Shard(0, args.tp_size).config(target)])
    assert all(parts)
    assert card.free - plan.slot < sum(parts) + pools <= card.free


@pytest.mark.parametrize(
    ("cards", "card_gib", "drafts"), [(1, 22.7, "MTP"), (2, 15.1, "MTP"), (2, 11.3, "NGRAM")]
)
def test_the_documented_room_for_the_27b_hybrid(cards, card_gib, drafts, config_of, monkeypatch):
    monkeypatch.setattr(MtpWeights, "missing", lambda _: [])
    target = config_of(HYBRID_27B)
    flags = f"--model-path m --quantization sym_int4 --tp {cards} --speculative-algorithm {drafts}"
    args = parse_flags(flags.split())
    card = replace(ARC, total=int(card_gib * GIB), free=int(card_gib * GIB))
    plan = MemoryPlan(WorkerConfig(args, target, find_draft(args, target)), card)
    row = f"| {card_gib} GiB | {drafts} | {plan.tokens:,} | {plan.states.max_requests} |"
    assert row in SCALING.read_text()


def test_a_size_that_does_not_divide_is_refused_with_those_that_do(config_of):
    with pytest.raises(LaunchError, match=r"--tp-size 5 .* These do: 1, 2, 4, 8, 40\.$"):
        check_divides(config_of(QWEN_32B), 5)


@pytest.mark.parametrize(
    ("memories", "all_reduce", "better_size"),
    [(4, 30e-6, None), (4, 150e-6, 2), (4, 1e-3, 1), (1, 30e-6, 1)],
)
def test_a_slow_link_gets_a_warning(memories, all_reduce, better_size, config_of, caplog):
    report_link(config_of(QWEN_32B), 4, memories, all_reduce, reading=0.010)
    advised = re.findall(r"too slow .* with --tp-size (\d+)", caplog.text)
    assert advised == ([str(better_size)] if better_size else [])


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"tp_size": 2, "nnodes": 2}, "--nnodes needs --dist-init-addr"),
        ({"tp_size": 3, "nnodes": 2}, "multiple of --nnodes"),
        ({"node_rank": 1}, "--node-rank 1"),
        ({"tp_size": 2, "dist_init_addr": "127.0.0.1"}, "not HOST:PORT"),
        ({"tp_size": 2, "dist_init_addr": "127.0.0.1:70000"}, "not HOST:PORT"),
        ({"dist_init_addr": "127.0.0.1:5000"}, "needs --tp-size"),
        ({"tp_size": 2, "dp_size": 2, "dist_init_addr": "[::1]:5000"}, "on one machine"),
        ({"dp_size": 2, "speculative_online_learning": "x"}, "all replicas would write"),
        ({"tp_size": 2, "speculative_draft_tensor_parallel_size": 2}, "must be 1"),
    ],
)
def test_flags_that_do_not_go_together(settings, named):
    with pytest.raises(LaunchError, match=named):
        check_topology(msgspec.structs.replace(ServerArgs(model_path="m"), **settings))


def test_a_rank_takes_its_nodes_next_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", set_device := Mock())
    args = ServerArgs(model_path="m", device="cuda", tp_size=4, nnodes=2, node_rank=1)
    open_own_device(msgspec.structs.replace(args, base_gpu_id=1), rank=3)
    set_device.assert_called_once_with(2)
    with pytest.raises(LaunchError, match=r"call for 4 cuda devices .* finds 3"):
        open_own_device(msgspec.structs.replace(args, base_gpu_id=2), rank=2)


def test_ranks_never_meet_on_every_interface():
    with pytest.raises(LaunchError, match="every interface"):
        meeting_address("0.0.0.0:5000")


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
