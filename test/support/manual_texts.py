"""Python's own manual, as a text that a tiny model can learn in seconds."""

import random
import re
from pydoc_data.topics import topics

from srt.sampling.params import SamplingParams

PROMPT_LENGTH = 24


def manual_texts():
    """Cut in two: to learn from, and for prompts."""
    text = " ".join(re.findall(r"[a-z]+[.,]?", " ".join(topics.values()).lower()))
    return text[: len(text) * 9 // 10], text[len(text) * 9 // 10 :]


def held_out_requests(tokenizer):
    """Sampled, since so small a model's greedy text repeats itself, which is too easy to guess."""
    learned, held_out = manual_texts()
    starts = random.Random(0).sample(range(len(held_out) - PROMPT_LENGTH), 400)
    prompts = [it for at in starts if (it := held_out[at : at + PROMPT_LENGTH]) not in learned][:24]
    assert len(prompts) == 24
    return [
        (tokenizer.encode(it).ids, SamplingParams(temperature=0.8, seed=seed, max_new_tokens=40))
        for seed, it in enumerate(prompts)
    ]
