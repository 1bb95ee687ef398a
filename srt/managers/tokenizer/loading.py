"""The parent's share of a launch: find the files, set the worker going, load the tokenizer."""

import logging
from dataclasses import dataclass
from pathlib import Path

import msgspec

from srt.args.server_args import AUTO, ServerArgs
from srt.chat.template import ChatTemplate
from srt.errors import LaunchError
from srt.managers.messages import WorkerConfig
from srt.managers.supervision.children import Children
from srt.managers.tokenizer.request import SamplingOptions
from srt.models.config import ModelConfig, load_model_config
from srt.sampling.params import SamplingParams
from srt.speculative.drafters.model.auto import cached_choice
from srt.speculative.drafters.model.source import find_draft
from srt.tokenization.model_tokenizer import ModelTokenizer
from srt.weights.hub import fetch_tokenizer
from srt.weights.settings_files import read_object

logger = logging.getLogger(__name__)

_GENERATION_CONFIG_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class ServedModel:
    """What the front end knows of the model."""

    tokenizer: ModelTokenizer
    template: ChatTemplate
    vocab_size: int
    end_token_ids: frozenset[int]
    chat_defaults: SamplingParams
    config: ModelConfig


def start_loading(args: ServerArgs, children: Children) -> ServedModel:
    """Returns while the worker is still loading."""
    logger.info("Loading %s", args.model_path)
    target = load_model_config(args.model_path, args.revision)
    choice = cached_choice(args, target) if args.speculative_algorithm == AUTO else None
    children.mailbox.send("worker", WorkerConfig(args, target, find_draft(args, target), choice))

    folder = Path(target.folder)
    tokenizer_folder = fetch_tokenizer(args.tokenizer_path or target.folder)
    tokenizer = ModelTokenizer(tokenizer_folder, args.trust_remote_code)
    template = ChatTemplate(
        tokenizer,
        args.chat_template,
        args.tool_call_parser,
        args.reasoning_parser,
        args.default_chat_template_kwargs,
    )
    if template.exists:
        where = "by the chat template" if template.shows_tools else "by the server"
        logger.info("Tools are described %s, and called as %s", where, template.tool_call_parser)
    if template.reasoning_parser:
        logger.info("Reasoning is set apart as %s", template.reasoning_parser)
    end_ids = template.end_ids([*target.eos_token_ids, tokenizer.named_id("eos_token")])
    defaults = _model_defaults(folder) if args.sampling_defaults == "model" else SamplingParams()
    return ServedModel(
        tokenizer,
        template,
        target.vocab_size,
        frozenset(i for i in end_ids if 0 <= i < target.vocab_size),
        defaults,
        target,
    )


def _model_defaults(folder: Path) -> SamplingParams:
    path = folder / "generation_config.json"
    config = read_object(path) if path.exists() else {}
    chosen = {key: config[key] for key in _GENERATION_CONFIG_FIELDS if config.get(key) is not None}
    try:
        msgspec.convert(chosen, SamplingOptions)
    except msgspec.ValidationError as error:
        raise LaunchError(
            f"{path}: {error}. Mend it, or use --sampling-defaults openai."
        ) from error
    if chosen:
        logger.info("Chat sampling defaults, from the model: %s", chosen)
    return msgspec.convert(chosen, SamplingParams)
