"""The top-level fields, alike on every route, that change an answer's speed and not its text."""

from typing import Annotated, Any, Literal

import msgspec

from srt.entrypoints.fields import parse_fields
from srt.entrypoints.openai_messages import content_text
from srt.errors import RequestError
from srt.managers.sampling_options import Hints
from srt.managers.tokenizer_manager import TokenizerManager

_Salt = Annotated[str, msgspec.Meta(max_length=1024)]


class HintFields(msgspec.Struct):
    speculation: bool = True
    cache_salt: _Salt = ""
    # SGLang's and OpenAI's names for it, and the only ones that sglang-router passes on.
    extra_key: _Salt = ""
    prompt_cache_key: _Salt = ""
    prediction: dict[str, Any] | None = None


class Prediction(msgspec.Struct):
    type: Literal["content"]
    content: str | Annotated[list[dict[str, Any]], msgspec.Meta(max_length=16384)]


async def take_hints(body: dict[str, Any], manager: TokenizerManager) -> Hints:
    """Removes their fields from `body`."""
    given = {name: body.pop(name, None) for name in HintFields.__struct_fields__}
    fields = parse_fields(given, HintFields, {})
    prediction_ids: list[int] = []
    if fields.prediction is not None:
        content = parse_fields(fields.prediction, Prediction, {}, "prediction").content
        if text := content_text(content, "prediction.content", separator=""):
            if not fields.speculation:
                raise RequestError("prediction", "cannot be used with `speculation: false`")
            prediction_ids = await manager.encode_prediction(text)
    salt = "\0".join(filter(None, (fields.cache_salt, fields.extra_key, fields.prompt_cache_key)))
    return Hints(fields.speculation, salt, tuple(prediction_ids))
