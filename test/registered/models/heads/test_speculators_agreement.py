"""The speculators library and our runtime draft the same logits from each other's heads."""

import json

import pytest
import torch
from msgspec.structs import replace

from srt.models.config import load_model_config
from srt.models.heads.configs import TrainedFor
from srt.models.heads.formats import HEAD_FORMATS
from support.ci_register import register_cpu_ci, run_file
from support.speculators_library import LATEST, WITH_EAGLE1, run_with_speculators
from support.watched_head import WatchedHead, request, write_target

register_cpu_ci(est_time=90, suite="nightly-cpu", nightly=True)

RELEASES = {"eagle": WITH_EAGLE1, "eagle3": LATEST}
PROMPT, ROOT = [3, 90, 41, 120, 7, 77, 150, 2, 88, 5, 211, 6], 14
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def write_our_head(folder, kind, target_folder):
    target = load_model_config(str(target_folder))
    token_ids = torch.arange(0, target.vocab_size, 1 if kind == "eagle" else 2)
    head = HEAD_FORMATS[kind](
        target=TrainedFor.of(target),
        target_hidden_size=target.hidden_size,
        feature_layers=(target.num_layers,) if kind == "eagle" else (1, 4, 6),
        draft_vocab_size=len(token_ids),
        fc_bias=kind == "eagle",
    )
    model = replace(target, layers=target.layers[:1])
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in head.shapes(model).items():
        noise = torch.randn(shape, generator=generator)
        tensors[name] = noise / shape[1] ** 0.5 if shape[1:] else 1 + 0.3 * noise
    if kind == "eagle3":
        tensors["d2t"] = token_ids - torch.arange(len(token_ids))
    folder.mkdir()
    head.write(folder, model, tensors)
    return folder


@pytest.fixture(scope="module", params=RELEASES)
def exchange(request, tmp_path_factory):
    """A folder with the target, our head, the library's heads and the library's logits."""
    kind, folder = request.param, tmp_path_factory.mktemp("exchange")
    rope = {"rope_parameters": LLAMA3_ROPE} if kind == "eagle3" else {}
    shape = {"vocab_size": 258, "hidden_size": 128}
    target = write_target(folder / "target", dtype=torch.bfloat16, **shape, **rope)
    ours = write_our_head(folder / "ours", kind, target)
    arguments = (kind, target, ours, folder, json.dumps([*PROMPT, ROOT]))
    run_with_speculators("speculators_side.py", *arguments, release=RELEASES[kind])
    return folder


@pytest.mark.parametrize(
    ("we_load", "they_ran"),
    [("ours", "converted"), ("converted", "converted"), ("plain", "plain"), ("extras", "extras")],
)
def test_draft_logits_agree_at_depths_1_to_3(exchange, we_load, they_ran):
    server = WatchedHead(exchange / "target", exchange / we_load, shape=(3, 1, 4))
    server.generate(request(PROMPT, logit_bias={ROOT: 100.0}))
    first = server.proposals[0]
    assert first.token_ids == [[*PROMPT, ROOT]]
    theirs = torch.load(exchange / "logits.pt")[they_ran]
    assert theirs.std() > 0.5
    torch.testing.assert_close(torch.cat(first.logits), theirs, rtol=0, atol=2e-4)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
