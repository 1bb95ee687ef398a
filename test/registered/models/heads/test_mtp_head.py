"""A checkpoint's own MTP head drafts, through the real worker, what transformers' drafts."""

import shutil

import pytest
import torch

from gguf_export import export_gguf
from srt.args.parser import parse_flags
from srt.backends.draft_sampler import SCORE_TEMPERATURE
from srt.errors import LaunchError
from srt.managers.messages import WorkerConfig
from srt.managers.worker.memory_plan import Memory, MemoryPlan
from srt.models.config import load_model_config
from srt.models.heads import draft_vocabulary
from srt.models.heads.catalog import remember_head
from srt.models.heads.draft_vocabulary import DraftVocabulary
from srt.models.heads.formats.mtp import MtpConfig
from srt.speculative.drafters.model.source import find_draft
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess
from support.mtp_reference import ReferenceHead, write_mtp_target
from support.plain_eagle import PlainHead
from support.published_models import write_stacked_copy, write_wrapped_copy
from support.quantized_models import AWQ, awq, rounding_with, write_quantized_copy
from support.tiny_models import QWEN35, QWEN35_MOE, edit_json, edit_tensors, write_model
from support.watched_head import VOCAB_SIZE, WatchedHead, request

register_cpu_ci(est_time=18, suite="base-a-test-cpu")

PROMPT = [3, 9, 4, 12, 7, 7, 15, 2, 8, 5, 11, 6, 14, 10, 13]
SMALL = {"vocab_size": VOCAB_SIZE, "eos_token_id": None}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_mtp_target(tmp_path_factory.mktemp("dense"), **SMALL)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return write_mtp_target(tmp_path_factory.mktemp("moe"), QWEN35_MOE, **SMALL)


def watched(target, **settings):
    return WatchedHead(target, None, speculative_draft_model_path=None, **settings)


def check(reference, server, *requests, token_ids=None):
    """Each node of each tree has the token and the prob that the reference's logits give it."""
    server.proposals.clear()
    answers = server.generate(*requests)
    columns = torch.tensor(token_ids or range(len(reference.token_ids)))
    token_ids = reference.token_ids[columns]
    assert max(proposal.tree.max_depth for proposal in server.proposals) == 3
    for proposal in server.proposals:
        for index, text in enumerate(proposal.token_ids):
            probs = {(): 1.0}
            for parent in proposal.expanded(index):
                logits = reference.guesses(text, parent)[columns]
                best = (logits / SCORE_TEMPERATURE).softmax(0).topk(2)
                for prob, token in zip(best.values, token_ids[best.indices], strict=True):
                    probs[*parent, int(token)] = probs[parent] * float(prob)
            drafted = zip(proposal.paths(index), proposal.tree.probs[index].tolist(), strict=True)
            assert dict(drafted) == pytest.approx(probs, rel=2e-3)
    return answers


@pytest.mark.parametrize("backend", ["cpu", "torch_native"])
@pytest.mark.parametrize("has_experts", [False, True])
def test_logits_at_every_node_of_a_tree(dense, moe, has_experts, backend):
    target = moe if has_experts else dense
    reference = ReferenceHead(target)
    server = watched(target, attention_backend=backend, device="cpu", chunked_prefill_size=6)
    asked = request(PROMPT[3:], 8)
    [answer] = check(reference, server, asked)
    assert answer.stats.accepted_drafts  # so later rounds read features that tree nodes left
    for proposal in server.proposals:
        by_node = torch.cat(proposal.logits[-proposal.tree.max_depth :])
        expected = [reference.guesses(proposal.token_ids[0], it) for it in proposal.expanded(0)]
        torch.testing.assert_close(by_node, torch.stack(expected), rtol=0, atol=1e-3)
    plain = InProcess(target, dtype="float32", max_total_tokens=256)
    assert answer.token_ids == plain.generate(asked)[0].token_ids


def test_as_it_is_published_and_after_a_cache_hit(moe, tmp_path):
    stacked = write_stacked_copy(moe, tmp_path / "stacked", within="mtp.")
    server = watched(write_wrapped_copy(stacked, tmp_path / "wrapped"))
    reference = ReferenceHead(moe)
    [first] = check(reference, server, request(PROMPT, 4))
    [again] = check(reference, server, request([*PROMPT, *first.token_ids, 2], 4))
    assert again.stats.cached_tokens


def test_from_a_quantized_checkpoint(moe, tmp_path):
    quantized, twin = write_quantized_copy(
        moe, tmp_path, AWQ | {"group_size": 32}, rounding_with(awq, group_size=32)
    )
    server = watched(quantized, attention_backend="torch_native")
    check(ReferenceHead(twin), server, request(PROMPT, 3))


def test_from_gguf(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    source = write_mtp_target(tmp_path / "source", QWEN35_MOE)
    export_gguf(load_model_config(str(source)), tmp_path / "m.gguf", "gpt-2", lambda name: "F32")
    check(ReferenceHead(source), watched(tmp_path / "m.gguf"), request(PROMPT, 3))
    borrowing = f"--spec-type draft-mtp -md {tmp_path / 'm.gguf'}"
    assert draft_of(source, borrowing).head.checkpoint == str(tmp_path / "m.gguf")


def test_a_published_eagle3_head_serves_these_targets_too(tmp_path):
    target = write_model(tmp_path / "target", **QWEN35_MOE | SMALL)
    head = PlainHead(target, vocabulary=(1, 2, 4, 5, 7, 8, 9, 12), feature_layers=(0, 1, 2))
    server = WatchedHead(target, head.write(tmp_path / "head", "specforge"))
    check(head, server, request(PROMPT, 4))


def test_default_precision_changes_no_text(moe):
    lossy = {"dtype": "bfloat16", "quantization": "sym_int8"}
    server = watched(moe, speculative_draft_model_quantization=None, **lossy)
    plain = InProcess(moe, max_total_tokens=256, **lossy)
    [answer], [expected] = (it.generate(request(PROMPT, 24)) for it in (server, plain))
    assert answer.token_ids == expected.token_ids
    exact = ReferenceHead(moe).guesses(server.proposals[0].token_ids[0])
    assert torch.cosine_similarity(server.proposals[0].logits[0][0].float(), exact, dim=0) > 0.95


def test_a_token_map(dense, tmp_path):
    torch.save(some := [1, 2, 4, 5, 7, 8, 9, 12, 13, 15], tmp_path / "freq.pt")
    server = watched(dense, speculative_token_map=str(tmp_path / "freq.pt"))
    check(ReferenceHead(dense), server, request(PROMPT, 4), token_ids=some)


def test_qwens_vocabulary_is_pruned_to_what_a_text_uses():
    vocabulary = DraftVocabulary(248_320)
    runs = sorted([*vocabulary.common, *vocabulary.blocks], key=min)
    assert [token for run in runs for token in run] == [*range(248_320)]
    assert vocabulary.num_common < 35_000
    assert all(token in vocabulary.common[-1] for token in range(248_044, 248_077))  # <think>...

    english, chinese = [5, 300, 9000, 248_068] * 100 + [70_000], [5, 100_000, 120_000] * 10
    assert vocabulary.blocks_for([english]) == vocabulary.blocks_for([chinese + english]) == []
    for texts in ([chinese], [english, chinese], [english + chinese]):
        first, second = vocabulary.blocks_for(texts)
        assert 100_000 in first
        assert 120_000 in second
    assert not DraftVocabulary(49_152).blocks


@pytest.mark.parametrize("borrows", [False, True])
def test_high_ids_are_drafted_for_a_text_that_uses_them(tmp_path, monkeypatch, borrows):
    if not borrows:  # as with --tp-size
        build = MtpConfig.build
        monkeypatch.setattr(MtpConfig, "build", lambda it, of: build(it.with_own_lm_head(), of))
    for name in ("_FIRST_IDS", "_BLOCK"):
        monkeypatch.setattr(draft_vocabulary, name, 1024)
    target = write_mtp_target(tmp_path, vocab_size=5200, tie_word_embeddings=borrows)
    reference, server = ReferenceHead(target), watched(target)
    common = [*range(1024), *range(4096, 5200)]
    for prompt, block in ((PROMPT, ()), ([*PROMPT, 2050, 3000], range(2048, 3072)), (PROMPT, ())):
        answer = request(prompt, 3, logit_bias={7: 100.0})
        check(reference, server, answer, token_ids=[*common, *block])


def draft_of(target, flags=""):
    args = parse_flags(f"--model-path {target} {flags}".split())
    return find_draft(args, load_model_config(str(target)))


@pytest.mark.parametrize(
    "flags",
    [
        "--speculative-algorithm EAGLE",
        "--speculative-algo NEXTN --speculative-num-steps 3 --speculative-eagle-topk 1 "
        "--speculative-num-draft-tokens 4 --speculative-draft-model-path {target}",
        "--speculative-algorithm EAGLE --speculative-draft-model-path {target}/",
        "--speculative-draft-model-path {target}",
        '--speculative-config {{"method":"mtp","num_speculative_tokens":2}}',
        "--spec-type draft-mtp",
    ],
)
def test_flags_that_ask_for_it(dense, flags):
    assert draft_of(dense, flags.format(target=dense)).head_kind == "mtp"


def test_a_trained_head_comes_first_and_a_model_may_still_draft_whole(dense, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    target = load_model_config(str(dense))
    head = PlainHead(write_model(tmp_path / "alike", **SMALL)).write(tmp_path / "head")
    trained_for = {"name": target.name, "fingerprint": target.fingerprint}
    edit_json(head / "config.json", alula={"format_version": 1, "target": trained_for})
    remember_head(target, head)
    assert draft_of(dense, "--speculative-algorithm NEXTN").head_kind == "eagle3"
    assert draft_of(dense, "--spec-type draft-mtp").head_kind == "mtp"
    own_path = f"--speculative-draft-model-path {dense}"
    assert draft_of(dense, f"--speculative-algorithm NEXTN {own_path}").head_kind == "mtp"
    assert draft_of(dense, f"--speculative-algorithm STANDALONE {own_path}").head_kind is None


def test_a_checkpoint_that_lacks_it_says_so_and_can_borrow_the_originals(dense, tmp_path):
    dropped = shutil.copytree(dense, tmp_path / "dropped")
    edit_tensors(dropped, {"mtp.fc.weight": None})
    for flags in ("--speculative-algorithm EAGLE", f"--speculative-draft-model-path {dropped}"):
        with pytest.raises(LaunchError, match=r"no mtp\.fc\.weight.*give the original model"):
            draft_of(dropped, flags)
    edit_json(dropped / "config.json", mtp_num_hidden_layers=None)
    check(ReferenceHead(dense), WatchedHead(dropped, dense), request(PROMPT, 4))

    with pytest.raises(LaunchError, match=r"(?s)comes with no MTP head.*alula train"):
        draft_of(write_model(tmp_path / "llama"), "--spec-type draft-mtp")
    wider = write_mtp_target(tmp_path / "wider", hidden_size=96, **SMALL)
    with pytest.raises(LaunchError, match=r"is for 3 layers of width 96.*STANDALONE"):
        draft_of(dense, f"--speculative-algorithm EAGLE --speculative-draft-model-path {wider}")


def storage_sizes(value):
    if isinstance(value, torch.Tensor):
        return {value.untyped_storage().data_ptr(): value.untyped_storage().nbytes()}
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return {at: size for part in parts for at, size in storage_sizes(part).items()}


@pytest.mark.parametrize("settings", [QWEN35, QWEN35_MOE], ids=["dense", "moe"])
def test_the_memory_plan_counts_what_it_holds(tmp_path, monkeypatch, settings):
    for name in ("_FIRST_IDS", "_BLOCK"):
        monkeypatch.setattr(draft_vocabulary, name, 1024)
    target = write_mtp_target(tmp_path, settings, vocab_size=5200)
    server = watched(target, attention_backend="torch_native")
    head = server.worker.step_runner.speculation.drafters[0].model.runner.model
    borrowed = storage_sizes(vars(server.worker.target.model))
    own = storage_sizes([vars(head), head._layer.loaded.weights])
    held = sum(size for at, size in own.items() if at not in borrowed)

    flags = "--speculative-algorithm EAGLE --dtype float32 --attention-backend torch_native"
    args = parse_flags(f"--model-path {target} {flags}".split())
    config = WorkerConfig(args, load_model_config(str(target)), draft_of(target, flags))
    assert MemoryPlan(config, Memory(1, 1, 1, False, "cpu")).draft == pytest.approx(held, rel=0.04)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
