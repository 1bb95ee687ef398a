"""DFlash and DFlash 2, trained by the speculators library alone, draft well here.

A random head could agree with a reference that is wired just as wrongly. These must be useful.
"""

import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from srt.sampling.params import SamplingParams
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess, draft_args, tokenizer_of, tree_args
from support.manual_texts import held_out_requests, manual_texts
from support.server import running_server
from support.speculators_library import run_with_speculators
from support.tiny_models import edit_json, edit_tensors, load_reference, write_model

register_cpu_ci(est_time=240, suite="nightly-cpu", nightly=True)

STEPS, BATCH, LENGTH = 500, 12, 64
TREE, CHAIN, SMALL_TREE = tree_args(7, 8, 24), tree_args(7, 1, 8), tree_args(7, 8, 8)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    shape = {"num_hidden_layers": 3, "intermediate_size": 192, "num_attention_heads": 2}
    folder = write_model(tmp_path_factory.mktemp("trained") / "target", family="qwen3", **shape)
    token_ids = torch.tensor(tokenizer_of(str(folder)).encode(manual_texts()[0]).ids)
    torch.save(token_ids, folder.parent / "text.pt")
    model, windows = load_reference(folder).requires_grad_(), token_ids.unfold(0, LENGTH + 1, 1)
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=STEPS)
    for _ in range(STEPS):
        ids = windows[torch.randint(len(windows), (BATCH,))]
        logits = model(ids[:, :-1], use_cache=False).logits
        F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    edit_tensors(folder, model.state_dict())
    return folder


@pytest.fixture(scope="module", params=["dflash", "dflash2"])
def head(request, target):
    run_with_speculators("dflash_side.py", "train", target, target.parent, request.param)
    return target.parent / request.param


@pytest.fixture(scope="module")
def requests(target):
    return held_out_requests(tokenizer_of(str(target)))


def serve(target, requests, head=None, shape=None):
    """Tokens a round, and the answers. A fixed tree takes no n-grams."""
    drafting = draft_args(head, "EAGLE") | shape if head else {}
    engine = InProcess(target, max_total_tokens=4096, **drafting)
    answers = [engine.generate(it)[0] for it in requests]
    assert not engine.worker.step_runner.faults.count
    accepted = sum(answer.stats.accepted_drafts for answer in answers)
    rounds = sum(answer.stats.rounds for answer in answers)
    return 1 + accepted / max(rounds, 1), [answer.token_ids for answer in answers]


def test_it_is_accepted_and_its_tree_beats_its_chain(target, head, requests):
    _, plain = serve(target, requests)
    found = [serve(target, requests, head, shape) for shape in (TREE, SMALL_TREE, CHAIN)]
    assert all(answers == plain for _, answers in found)
    tree, as_large, chain = (tokens for tokens, _ in found)
    print(f"Tree {tree:.2f}, a tree as large as the chain {as_large:.2f}, chain {chain:.2f}")
    assert chain >= 1.6
    assert tree > 1.15 * chain
    assert as_large > chain


def test_a_head_that_is_read_wrongly_is_not(target, head, requests, tmp_path):
    """With its rows one off, and with its features in another order."""
    right, _ = serve(target, requests, head, CHAIN)
    shifted, swapped = (shutil.copytree(head, tmp_path / it) for it in ("shifted", "swapped"))
    edit_json(shifted / "config.json", sample_from_anchor=True)
    fc = load_file(head / "model.safetensors")["fc.weight"]
    edit_tensors(swapped, {"fc.weight": fc.roll(len(fc), 1)})
    # Neighbouring layers of so small a target give like features, so their order costs less.
    for wrong, share in ((shifted, 0.7), (swapped, 0.9)):
        tokens, _ = serve(target, requests, wrong, CHAIN)
        print(f"{wrong.name} {tokens:.2f}")
        assert tokens - 1 < share * (right - 1)


def test_other_servers_command_lines(target, head, requests):
    """SGLang's for DFlash, with two ranks, and vLLM's for DFlash 2."""
    flags = ["--speculative-algorithm", "DFLASH", "--speculative-draft-model-path", head]
    flags += ["--speculative-dflash-block-size", 8, "--tp-size", 2]
    if head.name == "dflash2":
        config = f'{{"method": "dflash", "model": "{head}", "num_speculative_tokens": 7}}'
        flags = ["--speculative-config", config]
    prompt, greedy = requests[0][0], {"temperature": 0, "max_new_tokens": 40}
    with running_server(*flags, "--dtype", "float32", model=target) as server:
        reply = server.generate(prompt, **greedy)
    plain = InProcess(target, dtype="float32", max_total_tokens=256)
    assert reply["output_ids"] == plain.generate((prompt, SamplingParams(**greedy)))[0].token_ids
    assert reply["meta_info"]["spec_accept_length"] >= 1.5


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
