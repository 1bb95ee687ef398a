"""Heads in every published layout draft, through the real worker, what plain PyTorch drafts."""

import json
from functools import cache

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from gguf_export import export_gguf
from srt.backends.draft_sampler import SCORE_TEMPERATURE
from srt.models.config import load_model_config
from srt.models.decoder import read_embedding
from srt.models.heads.configs import TrainedFor
from srt.models.heads.folder import read_head_config
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess
from support.plain_eagle import LAYER_IDS, QWEN2, SECOND_SLIDES, PlainHead, renamed, write_files
from support.tiny_models import GEMMA4_SMALL, GPT_OSS, write_model
from support.watched_head import VOCAB_SIZE, WatchedHead, request, write_target

register_cpu_ci(est_time=15, suite="base-a-test-cpu")

PROMPT = [3, 9, 4, 12, 7, 7, 15, 2, 8, 5, 11, 6, 14, 10, 13]
SOME = (1, 2, 4, 5, 7, 8, 9, 12, 13, 15)

HEADS = {
    "eagle": ("original", {"kind": "eagle", "bias": True, "borrows": (), "dtype": torch.float16}),
    "eagle, no bias, two layers": ("specforge", {"kind": "eagle", "num_layers": 2}),
    "speculators eagle": ("speculators", {"kind": "eagle"}),
    "speculators eagle, norms": (
        "speculators",
        {"kind": "eagle", "bias": True, "variants": ("layernorms",)},
    ),
    "eagle3": ("original", {"vocabulary": SOME, "dtype": torch.float16}),
    "eagle3, narrower": ("original", {"vocabulary": SOME, "width": 32, "borrows": ()}),
    "eagle3, borrowing": ("original", {"borrows": ("embed_tokens", "lm_head")}),
    "specforge, named layers": ("specforge", {"feature_layers": (1, 3, 7), "bias": True}),
    "specforge, fc_norm": ("specforge", {"variants": ("fc_norm", "norm_output")}),
    "speculators": (
        "speculators",
        {"vocabulary": SOME, "variants": ("norm_before_residual",), "borrows": ()},
    ),
    "speculators, named layers, two deep": (
        "speculators",
        {"feature_layers": (0, 3, 5, 6), "variants": ("norm_before_fc",), "num_layers": 2},
    ),
    "eagle for Qwen2": (
        "original",
        {"kind": "eagle", "bias": True, "biased": "qkv", "settings": QWEN2},
    ),
    "eagle3, biases that no setting names": ("specforge", {"biased": "qkv"}),
    "attention_bias": (
        "speculators",
        {"biased": "qkvo", "num_layers": 2, "settings": {"attention_bias": True}},
    ),
    "eagle, a window": (
        "original",
        {"kind": "eagle", "windows": (4,), "settings": {"sliding_window": 4}},
    ),
    "a window on the second layer": (
        "speculators",
        {"num_layers": 2, "windows": (None, 3), "settings": SECOND_SLIDES},
    ),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("target"))


@cache
def plain_server(target):
    return InProcess(target, dtype="float32", max_total_tokens=1024, disable_radix_cache=True)


def check(head, server, *requests):
    """Every node of every round has the reference's token and prob, and the text is unchanged."""
    server.proposals.clear()
    answers = server.generate(*requests)
    plain = plain_server(head.target).generate(*requests)
    assert [answer.token_ids for answer in answers] == [answer.token_ids for answer in plain]

    assert max(proposal.tree.max_depth for proposal in server.proposals) == 3
    for proposal in server.proposals:
        for index, token_ids in enumerate(proposal.token_ids):
            paths, probs = proposal.paths(index), {(): 1.0}
            for parent in dict.fromkeys(path[:-1] for path in paths[1:]):
                best = (head.guesses(token_ids, parent) / SCORE_TEMPERATURE).softmax(0).topk(2)
                for prob, token in zip(best.values, head.token_ids[best.indices], strict=True):
                    probs[*parent, int(token)] = probs[parent] * float(prob)
            drafted = dict(zip(paths, proposal.tree.probs[index].tolist(), strict=True))
            assert drafted == pytest.approx(probs, rel=2e-3)
    return answers


@pytest.mark.parametrize("name", HEADS)
def test_each_layout_drafts_as_plain_pytorch_does(target, tmp_path, name):
    layout, options = HEADS[name]
    head = PlainHead(target, **options)
    check(head, WatchedHead(target, head.write(tmp_path, layout)), request(PROMPT))


@pytest.mark.parametrize(
    ("family", "layout", "variants"),
    [(GEMMA4_SMALL, "speculators", ("norm_before_residual",)), (GPT_OSS, "specforge", ())],
    ids=["Gemma 4", "gpt-oss"],
)
def test_heads_for_other_families(tmp_path, family, layout, variants):
    """They were trained on Gemma's embeddings without its multiplier."""
    sizes = {"vocab_size": VOCAB_SIZE, "eos_token_id": None, "sliding_window": 8}
    target = write_model(tmp_path / "target", **family | sizes)
    head = PlainHead(target, vocabulary=SOME, feature_layers=(0, 1), variants=variants)
    check(head, WatchedHead(target, head.write(tmp_path / "head", layout)), request(PROMPT))


@pytest.mark.parametrize(
    ("nested", "outer", "expected"),
    [([1, 3], None, (2, 4)), ([1, 3], [1, 3], (1, 3)), ([4, 8], None, (4, 8))],
    ids=["outputs", "the same as the inputs", "past the last output"],
)
def test_what_the_layer_ids_in_eagle_config_count(target, tmp_path, nested, outer, expected):
    config, tensors = PlainHead(target, feature_layers=expected).files("specforge")
    config |= {"eagle_config": {LAYER_IDS: nested}, LAYER_IDS: outer}
    folder = write_files(tmp_path, config, tensors)
    assert read_head_config(folder, load_model_config(str(target)))[0].feature_layers == expected


@pytest.mark.parametrize(
    ("settings", "windows"),
    [
        ({"use_sliding_window": False}, ()),
        ({"use_sliding_window": True, "max_window_layers": 28}, (5,)),
        ({"use_sliding_window": True, "max_window_layers": 28, "model_type": "qwen2"}, ()),
        ({"use_sliding_window": True, "max_window_layers": 0, "model_type": "qwen2"}, (5,)),
        ({"layer_types": ["full_attention"]}, ()),
        ({"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}, (5,)),
        ({"sliding_window": None, "eagle_config": {"sliding_window": 7}}, (7,)),
    ],
    ids=str,
)
def test_which_settings_turn_a_window_on(target, tmp_path, settings, windows):
    PlainHead(target, settings={"sliding_window": 5} | settings).write(tmp_path, "specforge")
    _, model = read_head_config(tmp_path, load_model_config(str(target)))
    assert tuple(it.window for it in model.attentions if it.window) == windows


@pytest.mark.parametrize("name", ["eagle", "eagle3", "eagle, a window"])
@pytest.mark.parametrize("chunk", [-1, 4])
def test_features_reach_the_head_cold_cached_and_in_chunks(target, tmp_path, name, chunk):
    head = PlainHead(target, **HEADS[name][1])
    server = WatchedHead(target, head.write(tmp_path), chunked_prefill_size=chunk)
    [cold] = check(head, server, request(PROMPT, 24))
    assert cold.stats.cached_tokens == 0
    assert cold.stats.accepted_drafts  # so later rounds read features that tree nodes left

    again, branching, going_on = check(
        head,
        server,
        request(PROMPT),
        request([*PROMPT[:9], 1, 1]),
        request([*PROMPT, *cold.token_ids[:20], 2]),
    )
    assert again.stats.cached_tokens == len(PROMPT) - 1
    assert branching.stats.cached_tokens == 9
    assert going_on.stats.cached_tokens >= len(PROMPT) + 20
    check(head, server, request([5]))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_bin_file_with_its_trainers_leftovers(target, tmp_path, zipped):
    head = PlainHead(target, vocabulary=SOME)
    config, tensors = head.files()
    tensors["midlayer.self_attn.rotary_emb.inv_freq"] = torch.ones(32)
    config["num_hidden_layers"] = 40
    write_files(
        tmp_path, config, tensors, "pytorch_model.bin", _use_new_zipfile_serialization=zipped
    )
    check(head, WatchedHead(target, tmp_path), request(PROMPT))


def test_other_spellings_that_sglang_reads(target, tmp_path):
    head = PlainHead(target, variants=("fc_norm", "norm_before_fc"))
    config, tensors = head.files("specforge")
    config["use_aux_norm"] = config.pop("fc_norm")
    config["eagle_config"] = {"norm_before_fc": config.pop("norm_before_fc")}
    older = {f"fc_norm.{i}": f"aux_norm_{name}" for i, name in enumerate(["low", "mid", "high"])}
    tensors = renamed(renamed(tensors, older), {"lm_head": "lm_head", "": "model."})
    check(head, WatchedHead(target, write_files(tmp_path, config, tensors)), request(PROMPT))


def test_a_target_with_tied_embeddings_lends_them(tmp_path):
    target = write_target(tmp_path / "target", tie_word_embeddings=True)
    head = PlainHead(target, "eagle")
    check(head, WatchedHead(target, head.write(tmp_path / "head")), request(PROMPT))


@pytest.mark.parametrize(("drift", "is_copy"), [(0, True), (0.3, False)])
def test_a_quantized_target_lends_its_embedding_to_a_head_with_a_copy(
    target, tmp_path, drift, is_copy
):
    """The memory plan counts no second table. A head for a fine-tune keeps its own."""
    quantized = tmp_path / "target.gguf"
    export_gguf(source := load_model_config(str(target)), quantized, "gpt-2", lambda name: "Q4_0")
    config, tensors = PlainHead(target).files()
    table = read_embedding(source)
    tensors["embed_tokens.weight"] = table + drift * table.roll(1, 1)
    worker = WatchedHead(quantized, write_files(tmp_path, config, tensors)).worker
    head = worker.step_runner.speculation.drafters[0].model.runner.model
    assert (head._embedding is worker.step_runner.target.model.embedding) == is_copy


def test_a_token_map_as_fr_spec_writes_it(target, tmp_path):
    torch.save([*reversed(SOME), SOME[3]], token_map := tmp_path / "freq.pt")
    head = PlainHead(target, "eagle", vocabulary=SOME)
    server = WatchedHead(target, head.write(tmp_path), speculative_token_map=str(token_map))
    check(head, server, request(PROMPT))


def test_acceptance_with_d2t_is_what_offline_evaluation_gives(target, tmp_path):
    head = PlainHead(target, vocabulary=SOME)
    server = WatchedHead(target, head.write(tmp_path), shape=(1, 3, 4), disable_radix_cache=True)
    prompts = [PROMPT[start:] for start in range(5)]
    served = expected = 0
    for prompt in prompts:
        [answer] = server.generate(request(prompt, 10))
        text, known = prompt + answer.token_ids, len(prompt) + 1
        while known < len(text) - 1:  # the last token needs no draft
            is_right = text[known] in head.token_ids[head.guesses(text[:known]).topk(3).indices]
            known, expected = known + 1 + is_right, expected + is_right
        served += answer.stats.accepted_drafts
    assert served == expected > 0


@pytest.mark.parametrize("name", ["eagle", "speculators", "eagle for Qwen2"])
def test_default_precision_changes_no_text(target, tmp_path, name):
    layout, options = HEADS[name]
    head = PlainHead(target, **options)
    lossy = {"dtype": "bfloat16", "speculative_draft_model_quantization": None}
    server = WatchedHead(target, head.write(tmp_path, layout), **lossy)
    plain = InProcess(target, dtype="bfloat16", max_total_tokens=1024)
    [answer], [expected] = (it.generate(request(PROMPT, 24)) for it in (server, plain))
    assert answer.token_ids == expected.token_ids
    first = server.proposals[0]
    exact = head.guesses(first.token_ids[0])
    assert torch.cosine_similarity(first.logits[0][0].float(), exact, dim=0) > 0.98


@pytest.mark.parametrize("is_hopeless", [True, False])
def test_lasting_failure_to_guess_is_warned_of_once(target, tmp_path, caplog, is_hopeless):
    server = WatchedHead(target, PlainHead(target, vocabulary=SOME).write(tmp_path), (1, 4, 5))
    banned = dict.fromkeys(SOME if is_hopeless else (), -100.0)
    server.generate(*(request(PROMPT[start:], 40, logit_bias=banned) for start in range(8)))
    assert sum(len(proposal.token_ids) for proposal in server.proposals) > 200
    assert sum("Likely causes" in message for message in caplog.messages) == is_hopeless


def rewritten(target, source, folder):
    """Reads a head and writes it as the trainer would. Returns what was written."""
    described = load_model_config(str(target))
    head, model = read_head_config(source, described)
    head = replace(head, target=TrainedFor.of(described))
    tensors = head.read_weights(source, model)
    folder.mkdir()
    head.write(folder, model, tensors)
    return head, model, tensors


@pytest.mark.parametrize("name", HEADS)
def test_a_written_head_reads_back_the_same(target, tmp_path, name):
    layout, options = HEADS[name]
    source = PlainHead(target, **options).write(tmp_path / "source", layout)
    head, model, tensors = rewritten(target, source, folder := tmp_path / "written")
    read_head, read_model = read_head_config(folder, load_model_config(str(target)))
    assert read_head == head
    of_the_files = ("name", "folder", "architecture", "stored_dtype")
    assert replace(read_model, **{key: getattr(model, key) for key in of_the_files}) == model
    expected = {
        key: tensor.bfloat16() if key != "d2t" else tensor
        for key, tensor in tensors.items()
        if key != "d2t" or head.draft_vocab_size < VOCAB_SIZE
    }
    torch.testing.assert_close(head.read_weights(folder, model), expected, rtol=0, atol=0)


def test_a_written_head_has_what_sglang_and_vllm_look_for(target, tmp_path):
    def written(name, **options):
        source = PlainHead(target, **options).write(tmp_path / f"{name} source", "speculators")
        rewritten(target, source, folder := tmp_path / name)
        config = json.loads((folder / "config.json").read_text())
        return config, load_file(folder / "model.safetensors")

    config, tensors = written("reduced", vocabulary=SOME, feature_layers=(1, 3, 7))
    assert config["architectures"] == ["LlamaForCausalLMEagle3"]
    assert (config["eagle_config"][LAYER_IDS], config[LAYER_IDS]) == ([0, 2, 6], [1, 3, 7])
    assert tensors.keys() == PlainHead(target, vocabulary=SOME).files("specforge")[1].keys()
    assert tensors["t2d"].nonzero().flatten().tolist() == list(SOME)

    config, _ = written("borrowing", borrows=("embed_tokens", "lm_head"))
    assert config["draft_vocab_size"] is None
    config, _ = written("first", kind="eagle")
    assert config["architectures"] == ["LlamaForCausalLMEagle", "LlamaForCausalLM"]
    config, _ = written("Qwen2", kind="eagle", biased="qkv")
    assert (config["architectures"][0], config["qkv_bias"]) == ("Qwen2ForCausalLMEagle", True)


def test_a_written_head_keeps_yarns_factor_under_each_servers_key(target, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.8782}
    source = PlainHead(target, settings={"rope_scaling": yarn}).write(tmp_path / "source")
    _, model, _ = rewritten(target, source, folder := tmp_path / "written")
    written = json.loads((folder / "config.json").read_text())["rope_scaling"]
    factors = (written["attn_factor"], written["attention_factor"])
    assert factors == pytest.approx((0.8782, 1), abs=1e-4)
    _, read_model = read_head_config(folder, load_model_config(str(target)))
    assert read_model.attentions[0].rope == model.attentions[0].rope


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
