"""A target and a draft that recite the same chats in different tokens."""

import json
from random import Random

from msgspec.structs import replace

from srt.sampling.grammar import translate
from srt.sampling.params import SamplingParams
from srt.speculative.origin import Origin
from support.in_process import InProcess, draft_args, tree_args
from support.two_tokenizers import CHATS, chat_ids

ORDER = {"name": {"type": "string"}, "count": {"type": "integer"}, "note": {"type": "string"}}
GRAMMARS = {
    "Greet": translate("regex", r"Hello 👋 [^\n]+\n\nBye"),
    "Order": translate(
        "json_schema", json.dumps({"type": "object", "properties": ORDER, "required": [*ORDER]})
    ),
}


class Pair:
    def __init__(self, tokenizer, target, draft):
        self.tokenizer, settings = tokenizer, {"dtype": "float32", "max_total_tokens": 4096}
        self.plain = InProcess(target, **settings)
        self.engine = InProcess(target, **settings, **draft_args(draft), **tree_args(8, 2, 12))
        self.greedy = SamplingParams(temperature=0, stop_token_ids=(tokenizer.eos_token_id,))

    def generate(self, *requests):
        answers, expected = self.engine.generate(*requests), self.plain.generate(*requests)
        assert [(it.token_ids, it.text, it.finish) for it in answers] == [
            (it.token_ids, it.text, it.finish) for it in expected
        ]
        assert self.engine.worker.step_runner.faults.count == 0
        return answers


def drafted(answer):
    """The indices of the answer's tokens that the model had drafted. A stop cuts a path short."""
    indices = set()
    for trace in answer.traces:
        tree = trace.tree
        drafts = [*zip(tree.parents, tree.token_ids, tree.origins, strict=True)][1:]
        for index, node in enumerate([0, *tree.path], trace.first_token):
            if (node, answer.token_ids[index], Origin.MODEL) in drafts:
                indices.add(index)
    return indices


def check_stops_grammars_and_sampling(pair, seed):
    """The text is the same, and the draft is accepted after each stop and through each grammar."""
    rng, requests = Random(seed), []
    for question, text in CHATS.items():
        at = rng.randrange(12, len(text) - 3)
        settings = {"stop": (text[at : at + rng.randint(2, 3)],), "trace": True, "seed": seed}
        settings |= rng.choice([{}, {"temperature": 0.5}]) | {"grammar": GRAMMARS.get(question)}
        requests.append((chat_ids(pair.tokenizer, question)[0], replace(pair.greedy, **settings)))
    stopped = pair.generate(*requests)
    whole = pair.generate(*[(prompt, replace(it, stop=())) for prompt, it in requests])
    rest = pair.generate(
        *[
            (prompt + answer.token_ids, replace(it, stop=(), grammar=None))
            for (prompt, it), answer in zip(requests, stopped, strict=True)
        ]
    )
    for text, (_, sampling), cut, answer in zip(
        CHATS.values(), requests, stopped, whole, strict=True
    ):
        assert (cut.text, answer.text) == (text.partition(sampling.stop[0])[0], text)
        assert answer.stats.accepted_drafts > 0.7 * len(answer.token_ids)
        assert max(drafted(answer)) >= len(answer.token_ids) - 4
    assert all(1 in drafted(it) for it in rest if len(it.token_ids) > 1)
