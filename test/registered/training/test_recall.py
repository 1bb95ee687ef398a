"""The fit of a graft's recall factors."""

import torch

from srt.training.recall import best_factors
from support.ci_register import register_cpu_ci, run_file

register_cpu_ci(est_time=2, suite="base-a-test-cpu")


def drawn(rows, factors):
    generator = torch.Generator().manual_seed(0)
    terms = torch.randn(rows, 8, len(factors), generator=generator, dtype=torch.float64)
    chosen = (terms @ factors).softmax(1).multinomial(1, generator=generator)
    return terms, torch.zeros_like(terms[:, :, 0]).scatter_(1, chosen, 1)


def test_planted_factors_are_found():
    planted = torch.tensor([0.9, 0.3, -0.4, 0], dtype=torch.float64)
    found = best_factors(*drawn(8000, planted), prior=torch.zeros(3))
    torch.testing.assert_close(found, planted, atol=0.04, rtol=0)


def test_a_few_tokens_change_little():
    prior = torch.tensor([-0.5, 0.5])
    factors = best_factors(*drawn(2, torch.tensor([1, 3, -3], dtype=torch.float64)), prior)
    assert 0 < (factors[1:] - prior).abs().max() < 0.2


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
