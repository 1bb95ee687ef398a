"""A draft with another tokenizer and template changes no text, and is accepted all through it."""

import pytest
from msgspec.structs import replace

from support import two_tokenizers
from support.ci_register import register_cpu_ci, run_file
from support.reciting_pair import Pair, check_stops_grammars_and_sampling, drafted
from support.two_tokenizers import CHATS, chat_ids, write_reciter

register_cpu_ci(est_time=16, suite="nightly-cpu", nightly=True)

KINDS = ("byte_level", "sentencepiece")


@pytest.fixture(scope="module")
def reciters(tmp_path_factory):
    tokenizers = {kind: getattr(two_tokenizers, kind)() for kind in KINDS}
    return {k: (it, write_reciter(tmp_path_factory.mktemp(k), it)) for k, it in tokenizers.items()}


@pytest.fixture(scope="module", params=[KINDS, KINDS[::-1]], ids=lambda it: f"{it[0]} target")
def pair(request, reciters):
    target, draft = request.param
    return Pair(*reciters[target], reciters[draft][1])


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
    check_stops_grammars_and_sampling(pair, seed)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
