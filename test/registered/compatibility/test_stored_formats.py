"""What earlier releases stored opens whole. fixtures/releases/README.md says how it was made."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from srt.cli import main
from srt.sampling.params import SamplingParams
from support.ci_register import register_cpu_ci, run_file
from support.released_files import RELEASES, enter_a_copy
from support.watched_head import WatchedHead

register_cpu_ci(est_time=5, suite="base-a-test-cpu")


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    enter_a_copy(tmp_path, monkeypatch)


@pytest.mark.parametrize("head", ["graft-1", "graft-2", "graft-3", "eagle-1", "eagle3-1"])
def test_a_head_drafts_as_its_release_did(head):
    released = json.loads(Path(f"{head}.json").read_text())
    server = WatchedHead("target", head, shape=(2, 2, 7))
    greedy = SamplingParams(temperature=0, max_new_tokens=len(released["answer"]))
    [answer] = server.generate((released["prompt"], greedy))

    assert answer.token_ids == released["answer"]
    for proposal, expected in zip(server.proposals, released["rounds"], strict=True):
        assert [list(path) for path in proposal.paths()[1:]] == expected["drafts"]
        chances = proposal.tree.probs[0, 1:].tolist()
        assert chances == pytest.approx(expected["chances"], rel=5e-3)


def test_an_unfinished_run_goes_on_from_its_examples_and_weights():
    output, released = Path("unfinished-1"), RELEASES / "unfinished-1/work"

    def examples_learned_after(examples, epochs):
        flags = f"--model-path target --data texts.jsonl --device cpu --output {output}"
        assert main(f"train {flags} --examples {examples} --epochs {epochs}".split()) == 0
        return json.loads((output / "work/progress.json").read_text())["examples_learned"]

    assert examples_learned_after(examples=5, epochs=3) == 12  # so it has taken no step
    head, kept = (
        load_file(output / it) for it in ("model.safetensors", "work/weights.safetensors")
    )
    for name, tensor in load_file(released / "weights.safetensors").items():
        torch.testing.assert_close(kept[name], tensor)
        if not name.startswith("momentum/") and name != "d2t":
            torch.testing.assert_close(head[name.replace("layers.0.", "midlayer.")], tensor)

    assert examples_learned_after(examples=6, epochs=4) == 20
    assert len([*output.glob("work/examples/*")]) == 6
    for path in released.glob("examples/*"):
        assert (output / "work/examples" / path.name).read_bytes() == path.read_bytes()


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
