"""A draft with another tokenizer and template changes no text, and is accepted all through it."""

import json
from random import Random

import pytest
from msgspec.structs import replace

from srt.sampling.grammar import translate
from srt.sampling.params import SamplingParams
from srt.speculative.origin import Origin
from support import two_tokenizers
from support.ci_register import register_cpu_ci, run_file
from support.in_process import InProcess, draft_args, tree_args
from support.two_tokenizers import CHATS, chat_ids, write_reciter

register_cpu_ci(est_time=16, suite="nightly-cpu", nightly=True)

KINDS = ("byte_level", "sentencepiece")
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


@pytest.fixture(scope="module")
def reciters(tmp_path_factory):
    tokenizers = {kind: getattr(two_tokenizers, kind)() for kind in KINDS}
    return {k: (it, write_reciter(tmp_path_factory.mktemp(k), it)) for k, it in tokenizers.items()}


@pytest.fixture(scope="module", params=[KINDS, KINDS[::-1]], ids=lambda it: f"{it[0]} target")
def pair(request, reciters):
    target, draft = request.param
    return Pair(*reciters[target], reciters[draft][1])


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


@pytest.mark.parametrize("question", CHATS)
def test_the_draft_goes_on_from_every_token(pair, question):
    """Roots fall inside its words, inside characters and after tags. The last draft is the end."""
    if question == "Think" and "<think>" not in pair.tokenizer.vocab:
        pytest.skip("the tags are text to this target, and so to a draft that learned other tokens")
    prompt, answer = chat_ids(pair.tokenizer, question)
    sampling = replace(pair.greedy, max_new_tokens=3, trace=True)
    cuts = range(len(answer) - 1)
    replies = pair.generate(*[(prompt + answer[:cut], sampling) for cut in cuts])
    assert [it.token_ids for it in replies] == [answer[cut : cut + 3] for cut in cuts]
    missed = [cut for cut, reply in zip(cuts, replies, strict=True) if 1 not in drafted(reply)]
    assert [pair.tokenizer.convert_ids_to_tokens(answer[it : it + 2]) for it in missed] == []


@pytest.mark.parametrize("seed", range(2))
def test_stops_grammars_and_sampling(pair, seed):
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


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
