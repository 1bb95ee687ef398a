"""What is trained is what is served: a trainer's logits are those of the independent references."""

import pytest
import torch

from srt.backends.draft_sampler import SCORE_TEMPERATURE
from srt.models.config import load_model_config
from srt.models.heads.folder import read_head_config
from srt.training import mtp_trainer, torch_layer
from srt.training import trainer as trainer_module
from srt.training.examples import ANSWER_WEIGHT, PROMPT_WEIGHT, Example
from srt.training.optimizer import Optimizer
from srt.training.trainers import trainer_class
from support.ci_register import register_cpu_ci, run_file
from support.mtp_reference import ReferenceHead, write_mtp_target
from support.plain_eagle import SECOND_SLIDES, PlainHead
from support.plain_graft import PlainGraft, streams
from support.tiny_models import GRANITE, QWEN35, QWEN35_MOE, load_reference, write_model
from support.watched_head import VOCAB_SIZE, write_target

register_cpu_ci(est_time=10, suite="base-a-test-cpu")

CPU = torch.device("cpu")
TEXT, PROMPT_LENGTH = [3, 9, 4, 12, 7, 7, 15, 2, 8, 5, 11, 6, 14, 10], 4
HEADS = {
    "eagle": ("original", {"kind": "eagle", "bias": True}),
    "eagle, norms": ("speculators", {"kind": "eagle", "variants": ("layernorms",)}),
    "eagle3": ("original", {"vocabulary": (1, 2, 4, 5, 7, 8, 9, 12, 13, 15), "bias": True}),
    "eagle3, fc_norm": ("specforge", {"variants": ("fc_norm", "norm_output"), "borrows": ()}),
    "eagle3, two deep": (
        "speculators",
        {"variants": ("norm_before_fc", "norm_before_residual"), "num_layers": 2},
    ),
    "eagle, biases and a window": (
        "original",
        {"kind": "eagle", "biased": "qkv", "windows": (2,), "settings": {"sliding_window": 2}},
    ),
    "eagle3, biases and a window on the second layer": (
        "speculators",
        {"num_layers": 2, "biased": "qkvo", "windows": (None, 3), "settings": SECOND_SLIDES},
    ),
    "graft": (None, {}),
    "graft, Qwen3": (None, {"family": "qwen3", "attention_bias": True}),
    "graft, Granite": (None, GRANITE),
    "graft, SmolLM3": (None, {"family": "smollm3", "no_rope_layers": [1, 0], "pad_token_id": None}),
    "graft, a window": (None, {"family": "mistral", "sliding_window": 3}),
    "mtp": ("inside", QWEN35),
    "mtp, experts": ("inside", QWEN35_MOE),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_target(tmp_path_factory.mktemp("target"))


class Case:
    def __init__(self, target, folder, name):
        layout, settings = HEADS[name]
        if layout is None:
            sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 32}
            sibling = write_model(folder / "sibling", **sizes, **settings)
            self.reference = PlainGraft(target, sibling)
            self.reference.write(folder)
        elif layout == "inside":
            target = write_mtp_target(folder, settings, vocab_size=VOCAB_SIZE)
            self.reference = ReferenceHead(target)
        else:
            self.reference = PlainHead(target, **settings)
            self.reference.write(folder, layout)
        described, transformer = load_model_config(str(target)), load_reference(target)
        head, model = read_head_config(folder, described)
        self.tensors = head.read_weights(folder, model)

        best = transformer(torch.tensor([TEXT])).logits[0].softmax(1).topk(VOCAB_SIZE)
        weights = torch.full((len(TEXT),), ANSWER_WEIGHT)
        weights[: PROMPT_LENGTH - 1] = PROMPT_WEIGHT
        features = streams(transformer, TEXT, head.feature_layers)
        self.example = Example(torch.tensor(TEXT), weights, features, best.indices, best.values)
        self.trainer = trainer_class(head.kind)(head, model, described, [self.example], CPU)
        self.tensors = self.tensors or self.trainer.initial_tensors([], [])
        self.parameters = self.trainer.start_from(self.tensors)

    def guesses(self):
        return self.trainer.forward(self.parameters, self.example, exact=True)


@pytest.fixture
def case(target, tmp_path, request, monkeypatch):
    monkeypatch.setattr(trainer_module, "compute_dtype", lambda device: torch.float32)
    return Case(target, tmp_path, request.param)


@pytest.mark.parametrize("fused_attention", [False, True])
@pytest.mark.parametrize("case", HEADS, indirect=True)
def test_logits_at_each_depth(case, fused_attention, monkeypatch):
    if fused_attention:
        monkeypatch.setattr(torch_layer, "_FEW_SCORES", 0)
    depths_seen = set()
    for guesses in case.guesses():
        assert guesses.vocabulary.tolist() == case.reference.token_ids.tolist()
        rows = zip(guesses.positions.tolist(), guesses.depths.tolist(), guesses.logits, strict=True)
        for position, depth, logits in rows:
            if (known := position + 1 - depth) > 1:
                expected = case.reference.guesses(TEXT[:known], TEXT[known : position + 1])
                torch.testing.assert_close(logits, expected, atol=2e-3, rtol=2e-3)
                depths_seen.add(depth)
    assert depths_seen == {0, 1, 2, 3}


@pytest.mark.parametrize("case", HEADS, indirect=True)
def test_a_head_comes_back_from_its_parameters(case):
    returned = case.trainer.tensors_from(case.parameters)
    assert returned.keys() == case.tensors.keys()
    for name, tensor in returned.items():
        torch.testing.assert_close(tensor.float(), case.tensors[name].float(), atol=0, rtol=0.01)


@pytest.mark.parametrize("case", ["eagle", "eagle3, fc_norm"], indirect=True)
def test_gradients_are_autograds(case):
    example, loss = case.example, 0
    for guesses in case.guesses():
        probs = torch.zeros(len(TEXT), VOCAB_SIZE).scatter(1, example.next_ids, example.next_probs)
        wanted = (probs[guesses.positions].log() / SCORE_TEMPERATURE).softmax(1)
        losses = torch.nn.functional.cross_entropy(
            guesses.logits / SCORE_TEMPERATURE, wanted, reduction="none"
        )
        losses = losses if guesses.extra_loss is None else losses + guesses.extra_loss
        loss += guesses.importance * losses @ example.weights[guesses.positions] / len(TEXT)
    expected = torch.autograd.grad(loss, [*case.parameters.values()])
    case.trainer.add_gradients(case.parameters, example, len(TEXT))
    for parameter, gradient in zip(case.parameters.values(), expected, strict=True):
        torch.testing.assert_close(parameter.grad, gradient, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("case", ["mtp, experts"], indirect=True)
def test_gradients_pass_through_frozen_experts(case, monkeypatch):
    def gradients():
        loss = sum(guesses.logits.square().sum() for guesses in case.guesses())
        return torch.autograd.grad(loss, case.parameters["fc.up"])

    found = gradients()
    monkeypatch.setattr(mtp_trainer._StoredProduct, "apply", lambda x, read: x @ read().T)
    torch.testing.assert_close(found, gradients())


def test_varied_examples_keep_each_tokens_row_and_teach_nothing_across_a_seam():
    def example(token_ids, weights):
        column = torch.tensor(token_ids)[:, None]
        return Example(column[:, 0], torch.tensor(weights), 2 * column, 3 * column, 4 * column)

    first = example([1, 2, 3, 4, 5], [0, 0, 0, 1, 1.0]).without_opening()
    both = Example.joined([first, example([6, 7, 8], [1, 1, 1.0])])
    assert both.token_ids.tolist() == [1, 4, 5, 6, 7, 8]
    assert both.weights.tolist() == [0, 1, 0, 0, 1, 1]
    assert torch.equal(both.features + both.next_probs, 2 * both.next_ids)
    assert torch.equal(both.features[:, 0], 2 * both.token_ids)


def test_the_optimizer_takes_orthogonal_steps_of_the_size_asked_for_and_drops_nan():
    generator = torch.Generator().manual_seed(0)
    weight = torch.zeros(48, 16, requires_grad=True)
    optimizer = Optimizer({"w": weight}, {"w": 0.1}, torch.float32)
    weight.grad = gradient = torch.randn(48, 16, generator=generator) * torch.logspace(0, -1.5, 16)
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    optimizer.step(0.5)
    step = weight.detach().clone()
    assert float(step.square().mean().sqrt()) == pytest.approx(0.05)
    assert torch.cosine_similarity(step.flatten(), -(left @ right).flatten(), dim=0) > 0.97

    weight.grad = torch.full_like(weight, torch.nan)
    optimizer.step(0.5)
    assert torch.equal(weight, step)
    assert weight.grad is None


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
