"""Reads the tokenizers and chat templates of a target and of a draft that has other ones."""

from srt.args.server_args import ServerArgs
from srt.chat.dialect import read_dialect
from srt.models.config import ModelConfig
from srt.tokenization.model_tokenizer import ModelTokenizer
from srt.tokenization.translation import Translation
from srt.weights.hub import fetch_tokenizer


def load_translation(
    target: ModelConfig, draft: ModelConfig, args: ServerArgs | None = None
) -> Translation:
    """`args` may name another tokenizer or template for the target."""
    args = args or ServerArgs(model_path=target.name)
    folder = fetch_tokenizer(args.tokenizer_path or target.folder)
    served = ModelTokenizer(folder, args.trust_remote_code)
    own = ModelTokenizer(fetch_tokenizer(draft.folder))
    return Translation(
        read_dialect(served, target.vocab_size, target.eos_token_ids, args.chat_template),
        read_dialect(own, draft.vocab_size, draft.eos_token_ids),
    )
