"""A hybrid model and its MTP head, both trained by transformers alone, draft well here.

A random head could agree with a reference that is wired just as wrongly. This one must be useful.
"""

import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from srt.sampling.params import SamplingParams
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess, tokenizer_of, tree_args
from support.manual_texts import held_out_requests, manual_texts
from support.mtp_reference import load_with_head, run_head, write_mtp_target
from support.server import running_server
from support.tiny_models import edit_tensors

register_cpu_ci(est_time=120, suite="nightly-cpu", nightly=True)

STEPS, BATCH, LENGTH = 500, 12, 64
TREE, CHAIN, LONG_CHAIN = tree_args(8, 4, 16), tree_args(8, 1, 9), tree_args(15, 1, 16)
STORED_NAMES = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "post_norm": "norm",
    "mtp_block": "layers.0",
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = write_mtp_target(tmp_path_factory.mktemp("target"), intermediate_size=192)
    model, head = load_with_head(folder)
    torch.manual_seed(0)
    train(model, head, torch.tensor(tokenizer_of(str(folder)).encode(manual_texts()[0]).ids))
    tensors = model.state_dict()
    for name, tensor in head.layers[0].state_dict().items():
        module, _, rest = name.partition(".")
        tensors[f"mtp.{STORED_NAMES[module]}.{rest}"] = tensor
    edit_tensors(folder, tensors)
    return folder


def train(model, head, token_ids):
    """On the next token, and the head on the two after that."""
    parameters = [*model.parameters(), *head.layers.parameters()]
    optimizer = torch.optim.AdamW(parameters, 1e-2)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=STEPS)
    windows = token_ids.unfold(0, LENGTH + 3, 1)
    for _ in range(STEPS):
        ids = windows[torch.randint(len(windows), (BATCH,))]
        shifted = ids.unfold(1, LENGTH, 1).unbind(1)
        outputs = [model.model(shifted[0], use_cache=False).last_hidden_state]
        for next_ids in shifted[1:3]:
            outputs.append(run_head(head, outputs[-1], next_ids))
        logits = model.lm_head(torch.cat(outputs))
        F.cross_entropy(logits.flatten(0, 1), torch.cat(shifted[1:]).flatten()).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


@pytest.fixture(scope="module")
def requests(target):
    return held_out_requests(tokenizer_of(str(target)))


def serve(target, requests, shape):
    """Tokens a round, and the answers. A fixed tree takes no n-grams."""
    drafting = {"speculative_algorithm": "EAGLE", **shape} if shape else {}
    engine = InProcess(target, max_total_tokens=4096, **drafting)
    answers = [engine.generate(it)[0] for it in requests]  # alone, so that no tree is cut
    accepted = sum(answer.stats.accepted_drafts for answer in answers)
    rounds = sum(answer.stats.rounds for answer in answers)
    return 1 + accepted / max(rounds, 1), [answer.token_ids for answer in answers]


def test_a_tree_gives_two_tokens_a_round_and_beats_chains(target, requests):
    _, plain = serve(target, requests, None)
    found = [serve(target, requests, shape) for shape in (TREE, CHAIN, LONG_CHAIN)]
    assert all(answers == plain for _, answers in found)
    tree, as_deep, as_large = (tokens for tokens, _ in found)
    print(f"Tree {tree:.2f}, a chain as deep {as_deep:.2f}, a chain as large {as_large:.2f}")
    assert tree >= 2
    assert tree > 1.1 * as_deep
    assert tree > as_large


def test_a_head_with_its_halves_swapped_does_not(target, requests, tmp_path):
    swapped = shutil.copytree(target, tmp_path / "swapped")
    fc = load_file(target / "model.safetensors")["mtp.fc.weight"]
    edit_tensors(swapped, {"mtp.fc.weight": fc.roll(len(fc), 1)})
    tokens, _ = serve(swapped, requests, TREE)
    print(f"Swapped {tokens:.2f}")
    assert tokens < 1.7


def test_sglangs_command_line_with_two_ranks(target, requests):
    flags = "--speculative-algo NEXTN --speculative-num-steps 3 --speculative-eagle-topk 1 "
    flags += "--speculative-num-draft-tokens 4 --mamba-scheduler-strategy extra_buffer --tp-size 2"
    prompt, greedy = requests[0][0], {"temperature": 0, "max_new_tokens": 40}
    with running_server(*flags.split(), "--dtype", "float32", model=target) as server:
        reply = server.generate(prompt, **greedy)
    plain = InProcess(target, dtype="float32", max_total_tokens=256)
    assert reply["output_ids"] == plain.generate((prompt, SamplingParams(**greedy)))[0].token_ids
    assert reply["meta_info"]["spec_accept_length"] >= 2


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
