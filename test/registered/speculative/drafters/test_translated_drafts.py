"""A quick run of the property that test_other_tokenizers.py checks at length."""

from support.ci_register import register_cpu_ci, run_file
from support.reciting_pair import Pair, check_stops_grammars_and_sampling
from support.two_tokenizers import byte_level, sentencepiece, write_reciter

register_cpu_ci(est_time=3, suite="base-a-test-cpu")


def test_emoji_cjk_stops_and_grammars_keep_the_text_and_the_drafts(tmp_path):
    target = write_reciter(tmp_path / "target", tokenizer := byte_level())
    draft = write_reciter(tmp_path / "draft", sentencepiece())
    check_stops_grammars_and_sampling(Pair(tokenizer, target, draft), seed=2)


if __name__ == "__main__":
    raise SystemExit(run_file(__file__))
