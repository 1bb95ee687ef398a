"""Answers keep to their grammar, and are the same however a request is run."""

import json
import re

import jsonschema
import pytest

from srt.backends.tree_ops import TreeOps
from srt.sampling.grammar import translate
from srt.sampling.params import SamplingParams
from srt.speculative.origin import Origin
from srt.speculative.tree import HostTree, Tree
from support.ci_register import register_cpu_ci, run_file
from support.engines import MODES, Engines
from support.in_process import InProcess
from support.tiny_models import EOS_ID, write_model, write_tokenizer

register_cpu_ci(est_time=15, suite="base-a-test-cpu")

SCHEMA = {
    "type": "object",
    "properties": {
        "colour": {"enum": ["red", "green", "blue"]},
        "sizes": {
            "type": "array",
            "items": {"type": "integer", "minimum": 0, "maximum": 999},
            "minItems": 3,
            "maxItems": 3,
        },
        "note": {"type": "string", "maxLength": 6},
    },
    "required": ["colour", "sizes", "note"],
    "additionalProperties": False,
}
NEAR_MISS = '{"colour": "grey", "sizes": [1, 2, 3, 4]}'
SUM = r"[0-9]{1,3}( plus [0-9]){2} is (odd|even|奇数)"
GRAMMARS = {
    "json_schema": json.dumps(SCHEMA),
    "regex": SUM,
    "ebnf": 'root ::= [0-9] [0-9]? term term " is " ("odd" | "even")\nterm ::= " plus " [0-9]',
    # llguidance cannot roll back over `max_tokens`, so this one gets no drafts from its grammar.
    "lark": 'start: head " is odd"\nhead[max_tokens=1]: /[0-9]+/',
}


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    return Engines(tmp_path_factory.mktemp("models"))


def bound(kind, text, prompt=(5, 6, 7), **sampling):
    settings = {"max_new_tokens": 100, "stop_token_ids": (EOS_ID,)} | sampling
    return list(prompt), SamplingParams(grammar=translate(kind, text), **settings)


def mixed_requests(engine):
    """Four of each kind of grammar, then four with none."""
    bait = engine.tokenizer.encode(NEAR_MISS).ids
    ways = [
        {"temperature": 0},
        {"temperature": 1.5, "seed": 1},
        {"top_k": 3, "top_p": 0.5, "seed": 2},
        {"temperature": 0, "frequency_penalty": 1, "logit_bias": {EOS_ID: 50}},
    ]
    requests = [bound(*grammar, bait, **way) for grammar in GRAMMARS.items() for way in ways]
    return requests + [(bait, SamplingParams(max_new_tokens=20, **way)) for way in ways]


@pytest.fixture(scope="module")
def plain_answers(engines):
    engine = engines.shared("plain")
    return [engine.generate(request)[0] for request in mixed_requests(engine)]


def test_answers_keep_to_their_grammars_and_end(plain_answers):
    assert {(it.finish.reason, it.finish.matched) for it in plain_answers[:16]} == {
        ("stop", EOS_ID)
    }
    texts = [answer.text for answer in plain_answers]
    for text in texts[:4]:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert len(set(texts[:4])) > 1
    assert all(re.fullmatch(SUM, text) for text in texts[4:12])
    assert all(re.fullmatch("[0-9] is odd", text) for text in texts[12:16])


@pytest.mark.parametrize("mode", MODES)
def test_answers_equal_those_of_plain_decoding(engines, plain_answers, mode):
    engine = engines.shared(mode)
    answers = engine.generate(*mixed_requests(engine))
    assert [(it.text, it.token_ids, it.finish) for it in answers] == [
        (it.text, it.token_ids, it.finish) for it in plain_answers
    ]
    assert any(it.stats.retractions for it in answers[:16]) == (mode in ("tight", "tree"))


@pytest.mark.parametrize(
    "way", [{"temperature": 0}, {}, {"top_k": 20}, {"top_p": 0.7}, {"min_p": 0.2}], ids=str
)
def test_a_token_is_drawn_as_if_the_forbidden_ones_had_no_chance(engines, way):
    letters = SamplingParams(max_new_tokens=60, logit_bias=dict.fromkeys(range(2, 28), 100), **way)
    requests = ([5, 6, 7], letters), bound("regex", "[a-z]{60}", **way)
    biased, masked = engines.shared("plain").generate(*requests)
    assert masked.text == biased.text


@pytest.mark.parametrize("mode", ["ngram", "tree"])
def test_forced_tokens_are_drafted_and_never_rejected(engines, mode):
    request = bound("regex", "[0-9]" + "the quick brown fox jumps over", trace=True)
    [answer] = engines.shared(mode).generate(request)
    assert len(answer.token_ids) == 32
    assert answer.stats.rounds <= 4
    assert answer.stats.accepted_by_origin == (0, 0, 0, 31 - answer.stats.rounds)
    assert answer.stats.proposed_by_origin[Origin.GRAMMAR] == 31 - answer.stats.rounds


def test_ngram_drafts_keep_to_the_grammar(engines):
    engine = engines.shared("ngram")
    prompt = engine.tokenizer.encode("axbyaabzbb" * 3).ids
    [answer] = engine.generate(bound("regex", "[ab]{40}", prompt, trace=True))
    drafts = [token for trace in answer.traces for token in trace.tree.token_ids[1:]]
    assert set(engine.tokenizer.decode(drafts)) == {"a", "b"}


def test_a_forced_token_takes_the_chances_of_its_siblings(engines):
    device = engines.shared("plain").worker.target.device
    model, chain = HostTree.root(), HostTree.root()
    for token, parent, prob in (7, 0, 0.6), (8, 0, 0.2), (5, 1, 0.3), (6, 2, 0.1):
        model.add(token, parent, prob, Origin.MODEL)
    chain.add(8, 0, 1.0, Origin.GRAMMAR)
    forced = Tree.upload(device, [chain, HostTree.root()])
    tree = Tree.upload(device, [model] * 2).merged(TreeOps(), forced)
    assert tree.probs[0, :5].tolist() == pytest.approx([1, 0, 1, 0, 0.5])
    assert tree.probs[1, :5].tolist() == pytest.approx(model.probs)
    assert tree.indices[3, :, 2].tolist() == [Origin.GRAMMAR, Origin.MODEL]


def test_an_answer_that_runs_out_of_tokens_says_so(engines):
    [answer] = engines.shared("ngram").generate(bound("regex", "abcdefgh", max_new_tokens=5))
    assert (answer.text, answer.finish.reason) == ("abcde", "length")


@pytest.mark.parametrize("tokenizer_size", [258, 400], ids=["padded model", "padded tokenizer"])
def test_vocabularies_of_two_sizes(tmp_path, tokenizer_size):
    write_tokenizer(model := write_model(tmp_path, vocab_size=330), tokenizer_size)
    engine = InProcess(model, max_total_tokens=256)
    [answer] = engine.generate(bound("regex", "[ -~]{60}", temperature=5))
    assert re.fullmatch("[ -~]{60}", answer.text)
    assert max(answer.token_ids) < min(tokenizer_size, 330)


@pytest.mark.parametrize("mode", ["plain", "ngram"])
def test_a_grammar_that_fails_ends_its_own_request_alone(engines, mode):
    engine, free = engines.shared(mode), ([5, 6], SamplingParams(max_new_tokens=30))
    # The second is sound until its last rule, whose choices overflow a row of the parser.
    choices = "|".join(f"r{index}" for index in range(2100))
    rules = "".join(f'r{index}: "x" "{index}"\n' for index in range(2100))
    too_wide = f"start: /[ab]/ /[cd]/ /[ef]/ rest\nrest: {choices}\n{rules}"
    unsound, late, other = engine.generate(bound("lark", "start: y"), bound("lark", too_wide), free)
    for answer in unsound, late:
        assert (answer.finish.reason, answer.finish.is_requests_fault) == ("error", True)
        assert answer.finish.message.startswith("The grammar cannot be followed")
    assert (len(unsound.token_ids), len(late.token_ids)) == (0, 3)
    assert other.token_ids == engine.generate(free)[0].token_ids


def test_a_request_that_breaks_a_shared_matcher_leaves_the_others_working(engines):
    # llguidance panics at a `stop`, and from then on in every copy of that matcher.
    grammar = 'start: "a" head | /b{20}/\nhead[stop=" "]: /[0-9]/'
    a, b = (bound("lark", grammar, logit_bias={letter: 100}) for letter in (2, 3))
    engine = engines.shared("plain")
    breaker, neighbour = engine.generate(a, b)
    [later] = engine.generate(b)
    assert (breaker.finish.reason, breaker.finish.is_requests_fault) == ("error", True)
    assert "backtrace" not in breaker.finish.message
    assert neighbour.text == later.text == "b" * 20


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
