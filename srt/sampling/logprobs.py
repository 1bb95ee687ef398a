"""Reads logprobs from the target's logits."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from srt.model_executor.device import Device
from srt.sampling.params import LogprobOptions, TokenLogprob

_IMPOSSIBLE = -9999.0  # as in OpenAI's API, since JSON has no infinity
_ROWS_AT_ONCE = 32  # each is copied twice, in float32


def read_logprobs(
    logits: Tensor, token_ids: Sequence[int], options: LogprobOptions, device: Device
) -> list[TokenLogprob]:
    """Row r of `logits` predicts token r. A row that is no distribution gives NaN."""
    asked = 1 + len(options.token_ids)
    wanted = device.upload(np.array([(token, *options.token_ids) for token in token_ids], np.int64))
    values, top_ids = [], []
    for rows, columns in zip(logits.split(_ROWS_AT_ONCE), wanted.split(_ROWS_AT_ONCE), strict=True):
        logprobs = rows.float().log_softmax(1)
        top = logprobs.topk(options.top)
        values.append(torch.cat([logprobs.gather(1, columns), top.values], 1))
        top_ids.append(top.indices)
    table = torch.cat(values).clamp(min=_IMPOSSIBLE).tolist()
    return [
        TokenLogprob(token, row[0], tuple(zip(ids, row[asked:], strict=True)), tuple(row[1:asked]))
        for token, row, ids in zip(token_ids, table, torch.cat(top_ids).tolist(), strict=True)
    ]
