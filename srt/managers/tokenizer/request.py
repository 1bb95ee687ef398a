"""What every route asks of the engine: a prompt or a chat, and how to answer it."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from srt.chat.request import Chat, OutputFormat
from srt.chat.tools import to_json
from srt.errors import RequestError
from srt.sampling.grammar import GrammarKind
from srt.sampling.params import LogprobOptions

# The sampler divides float32 logits by the temperature and by the repetition penalty.
TINY, _HUGE = 1e-6, 1e6

TokenCount = Annotated[int, Meta(ge=0)]
Rid = Annotated[str, Meta(max_length=1024)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_StopString = Annotated[str, Meta(max_length=1024)]  # an empty one asks for nothing


class SamplingOptions(msgspec.Struct, kw_only=True):
    """The options that have one name on every route. None takes the route's default."""

    n: Annotated[int, Meta(ge=1, le=128)] = 1
    temperature: Annotated[float, Meta(ge=0, le=_HUGE)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None  # 0 and -1 keep every token
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=TINY, le=2)] | None = None
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] = {}
    stop: _StopString | Annotated[list[_StopString], Meta(max_length=64)] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None

    def output_format(
        self, prefix: str = "", other: OutputFormat | None = None
    ) -> OutputFormat | None:
        """`prefix` leads to these fields in the body. `other` is from a protocol's own field."""
        schema = self.json_schema
        texts: dict[GrammarKind, str | None] = {
            "json_schema": to_json(schema) if isinstance(schema, dict) else schema,
            "regex": self.regex,
            "ebnf": self.ebnf,
        }
        for kind, text in texts.items():
            if text is not None:
                if other:
                    raise RequestError(prefix + kind, f"cannot be used with {other.field}")
                other = OutputFormat(kind, text, prefix + kind)
        return other


@dataclass(frozen=True)
class Hints:
    """The part of a request that leaves the text as it is."""

    speculation: bool = True
    cache_salt: str = ""
    prediction_ids: tuple[int, ...] = ()
    trace: bool = False
    owner: str = ""  # who may abort it


@dataclass(frozen=True)
class FieldNames:
    """What a route calls these fields, for its error messages."""

    prompt: str
    max_tokens: str = "max_new_tokens"
    min_tokens: str = "min_new_tokens"
    top_logprobs: str = "top_logprobs_num"
    prompt_logprobs: str = "logprob_start_len"
    answers: str = "n"  # what sets their number


@dataclass(frozen=True)
class RawPrompt:
    content: str | list[int]  # in a text, the client writes its own control tokens
    output_format: OutputFormat | None = None
    add_special_tokens: bool = True  # to a text


@dataclass(frozen=True)
class GenerationRequest:
    """For `options.n` answers. Answer i has the seed plus i."""

    prompt: RawPrompt | Chat
    names: FieldNames
    options: SamplingOptions = field(default_factory=SamplingOptions)
    hints: Hints = Hints()
    max_tokens: int | None = None  # a cap. 0 only prefills
    default_max_tokens: int | None = None  # None is for as many as fit
    min_tokens: int = 0
    seed: int | None = None
    logprobs: LogprobOptions | None = None
    rid: str | None = None  # or each answer draws its own
