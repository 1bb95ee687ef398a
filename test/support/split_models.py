"""A model that is awkward to split over ranks, and the answers that one rank gives."""

from concurrent.futures import ThreadPoolExecutor

from srt.sampling.params import SamplingParams
from support.in_process import InProcess
from support.tiny_models import write_model

# Four ranks share two KV heads, and get unequal parts of the MLP and of the vocabulary.
SHAPE = {
    "hidden_size": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "intermediate_size": 640,
    "vocab_size": 259,
    "num_hidden_layers": 3,
    "max_position_embeddings": 4096,
}
# The last is read in two chunks, of which the first wants no logits.
PROMPTS = [[2 + (seed + at * at) % 250 for at in range(n)] for seed, n in enumerate((1, 30, 300))]
GREEDY = {"temperature": 0, "max_new_tokens": 24, "ignore_eos": True}


def write_target(folder, **config):
    return write_model(folder, **SHAPE | config)


def one_rank_answers(model, **settings):
    engine = InProcess(model, dtype="float32", max_total_tokens=1000, **settings)
    sampling = SamplingParams(temperature=0, max_new_tokens=GREEDY["max_new_tokens"])
    return [answer.token_ids for answer in engine.generate(*((ids, sampling) for ids in PROMPTS))]


def replies_of(server):
    """To PROMPTS, sent all at once."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda prompt: server.generate(prompt, **GREEDY), PROMPTS))


def answers_of(server):
    return [reply["output_ids"] for reply in replies_of(server)]


def prompt_logprobs(server, token_ids):
    reply = server.client.completions.create(
        model="m", prompt=token_ids, max_tokens=1, echo=True, logprobs=1
    )
    return reply.choices[0].logprobs.token_logprobs[: len(token_ids)]
