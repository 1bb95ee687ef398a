"""One tiny model under each way of drafting and scheduling, for tests that compare them."""

from functools import cache

from support.in_process import InProcess, draft_args, tree_args
from support.tiny_models import write_blurred_copy, write_model

# A pool this small, with chunks this short, forces retractions.
TIGHT = {"max_total_tokens": 160, "chunked_prefill_size": 8}
_COMMON = {"max_total_tokens": 2048, "dtype": "float32"}
MODES = ("tight", "self-draft", "tree", "ngram", "planned")


class Engines:
    def __init__(self, folder):
        self.target = write_model(folder / "target")
        self.draft = write_blurred_copy(self.target, folder / "draft")
        self.shared = cache(self.start)

    def start(self, mode, **settings):
        of_mode = {
            "plain": {"disable_radix_cache": True, "chunked_prefill_size": -1},
            "tight": TIGHT,
            "self-draft": draft_args(self.target) | tree_args(8, 1, 9),
            "tree": draft_args(self.draft) | tree_args(3, 3, 8) | TIGHT,
            "ngram": {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 12},
            "planned": draft_args(self.draft),
        }[mode]
        return InProcess(self.target, **_COMMON | of_mode | settings)
