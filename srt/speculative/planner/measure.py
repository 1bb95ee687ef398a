"""Times a model's passes at launch."""

from dataclasses import replace
from itertools import accumulate
from time import perf_counter

import numpy as np
import torch

from srt.backends.layout import PADDING_SLOT
from srt.model_executor.batch import Segment, StateUse, build_batch
from srt.model_executor.runner import ModelRunner
from srt.models.heads.base import Head
from srt.models.weight_counts import layer_weight_count
from srt.speculative.planner.cost import Measurement, knot_rows

MAX_MEASURED_ROWS = 128
_MIN_MEASURED_ROWS = 64  # in the largest pass. Smaller ones overstate what a further row costs
_NO_LONGER_FREE, _MIN_SKIPPED_ROWS = 1.6, 12  # a pass's time over one row's, and from how many rows
_ENOUGH_SECONDS = 0.02  # of repeated timings of one pass


def measure(runner: ModelRunner, max_rows: int = MAX_MEASURED_ROWS) -> Measurement:
    """Skips ahead once rows are no longer free, which keeps a slow machine's launch short."""
    config, timed = runner.config, dict[int, float]()
    knots = knot_rows(runner.ops.tile_heights, bool(config.mixtures))
    fitting = [it for it in knots if it <= min(max_rows, MAX_MEASURED_ROWS)]
    for rows in fitting:
        timed[rows] = _time_pass(runner, rows)
        if timed[rows] > _NO_LONGER_FREE * timed[1] and rows >= _MIN_SKIPPED_ROWS:
            break
    if rows < (enough := min(_MIN_MEASURED_ROWS, fitting[-1])):
        rows = enough
        timed[rows] = _time_pass(runner, rows)
    # Noise only ever adds time, and fewer rows never cost more.
    floors = list(accumulate(reversed(timed.values()), min))[::-1]
    steady = np.interp(knots[: knots.index(rows) + 1], [*timed], floors).tolist()

    weights = layer_weight_count(config, active=True) + config.vocab_size * config.hidden_size
    a_key = sum(2 * it.head_size * it.num_kv_heads for it in config.attentions)
    a_score = sum(2 * it.head_size * it.num_heads for it in config.attentions)
    return Measurement(knots, steady, a_key / weights, a_score / weights)


def _time_pass(runner: ModelRunner, rows: int) -> float:
    device, config = runner.device, runner.config
    # Equal tokens would all go to the same experts. Common ones have the low ids.
    token_ids = (config.vocab_size ** np.random.default_rng(0).random(rows)).astype(int).tolist()
    state = StateUse(1, saves={0: 2}) if config.recurrences else None  # no request holds any yet
    batch = build_batch(device, [Segment(np.full(rows, PADDING_SLOT), token_ids, rows, state)])
    if isinstance(runner.model, Head):
        features = torch.zeros(rows, config.hidden_size, device=device.torch)
        batch = replace(batch, features=features.to(runner.ops.activation_dtype))
    timings: list[float] = []
    # The first run may compile or capture.
    while len(timings) < 2 or (len(timings) < 5 and sum(timings[1:]) < _ENOUGH_SECONDS):
        device.synchronize()
        start = perf_counter()
        runner.forward(batch)
        device.synchronize()
        timings.append(perf_counter() - start)
    return min(timings)
