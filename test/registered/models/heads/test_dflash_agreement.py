"""The speculators library and our runtime score DFlash's and DFlash 2's blocks alike.

Every row of every round is compared, on texts that outgrow the windows.
"""

import json
import shutil

import pytest
import torch

from srt.backends.draft_sampler import SCORE_TEMPERATURE
from support.ci_register import register_cpu_ci, run_file
from support.dflash_heads import WatchedBlocks, write_dflash
from support.in_process import InProcess
from support.speculators_library import run_with_speculators
from support.watched_head import request, write_target

register_cpu_ci(est_time=60, suite="nightly-cpu", nightly=True)

PROMPT = [3, 30, 21, 12]
# Penalties keep a random model's greedy text from repeating itself.
REQUEST = request(PROMPT, tokens=24, temperature=0, frequency_penalty=2.0)
THEIR_HEADS = ("plain", "causal windows", "fewer tokens", "second", "second from anchor")


@pytest.fixture(scope="module")
def exchange(tmp_path_factory):
    """A folder with the target and all heads, the target's text, and the library's scores."""
    folder = tmp_path_factory.mktemp("exchange")
    target = write_target(folder / "target", vocab_size=40, num_hidden_layers=4, eos_token_id=None)
    write_dflash(folder / "z-lab", target)
    [answer] = InProcess(target, dtype="float32", max_total_tokens=256).generate(REQUEST)
    text = PROMPT + answer.token_ids
    run_with_speculators("dflash_side.py", "score", target, folder, json.dumps(text))
    for name in THEIR_HEADS:
        write_in_zlabs_layout(folder / name, folder / f"{name} as z-lab's")
    return folder, text, torch.load(folder / "scores.pt")


def write_in_zlabs_layout(source, folder):
    shutil.copytree(source, folder)
    theirs = json.loads((source / "config.json").read_text())
    prefixes = ("block_size", "mask_token_id", "sample_from", "conv_", "selector_", "draft_vocab")
    own = {key: value for key, value in theirs.items() if key.startswith(prefixes)}
    own["target_layer_ids"] = [index - 1 for index in theirs["aux_hidden_state_layer_ids"]]
    settings = theirs["transformer_layer_config"] | {"model_type": "qwen3", "dflash_config": own}
    settings["architectures"] = theirs["architectures"]
    if theirs["sliding_window_non_causal"]:
        settings["is_causal"] = False
    (folder / "config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("backend", ["cpu", "torch_native"])
@pytest.mark.parametrize(
    ("we_load", "they_ran"),
    [
        *((name, name) for name in (*THEIR_HEADS, "converted")),
        ("z-lab", "converted"),
        ("fewer tokens as z-lab's", "fewer tokens"),
        ("causal windows as z-lab's", "causal windows, moving"),
        ("second as z-lab's", "second, moving"),
        ("second from anchor as z-lab's", "second from anchor"),
    ],
)
def test_every_row_agrees(exchange, backend, we_load, they_ran):
    folder, text, scores = exchange
    theirs = scores[they_ran]
    shape = (theirs["logits"].shape[1], 3, 20)
    server = WatchedBlocks(folder / "target", folder / we_load, shape, attention_backend=backend)
    [answer] = server.generate(REQUEST)
    assert PROMPT + answer.token_ids == text
    assert len(server.blocks) > 10
    for block in server.blocks:
        at_root = {name: it[len(block.token_ids) - 1] for name, it in theirs.items()}
        assert at_root["logits"].std() > 0.5
        torch.testing.assert_close(block.logits, at_root["logits"], rtol=0, atol=2e-4)
        if "ids" in at_root:
            expected = [selected_prob(at_root, block.token_ids[-1], it) for it in block.paths]
            assert block.probs == pytest.approx(expected, rel=2e-3)
            assert block.paths[0] == (best_after(at_root, block.token_ids[-1]),)


def selected_prob(scores, root, path):
    """The selector shares out what a row's best tokens had together."""
    prob = 1.0
    for row, (before, token) in enumerate(zip((root, *path), path, strict=False)):
        ids = scores["ids"][row]
        together = (scores["logits"][row] / SCORE_TEMPERATURE).softmax(0)[ids].sum()
        shares = (scores["after"][row, before] / SCORE_TEMPERATURE).softmax(0)
        prob *= float(together * shares[ids.tolist().index(token)])
    return prob


def best_after(scores, root):
    return int(scores["ids"][0, scores["after"][0, root].argmax()])


def test_the_two_kinds_of_window_differ(exchange):
    _, _, scores = exchange
    for name in ("causal windows", "second"):
        assert (scores[name]["logits"] - scores[f"{name}, moving"]["logits"]).abs().max() > 0.1


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
