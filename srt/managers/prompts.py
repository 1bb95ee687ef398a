"""Turns text and conversations into token ids, and token ids back into text."""

from pathlib import Path

from srt.chat.template import Chat, ChatTemplate, Message
from srt.errors import LaunchError, RequestError
from srt.managers.token_bytes import TokenBytes

_USUAL_CHARACTERS_PER_TOKEN = 8  # at most
_SLICE_CHARACTERS = 2**16
_TOKENS_PER_CUT = 16  # more than slicing a text adds at one place


class PromptEncoder:
    def __init__(
        self,
        folder: Path,
        trust_remote_code: bool,
        chat_template: str | None = None,
        tool_call_parser: str | None = None,
    ) -> None:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast  # slow to import

        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # transformers raises a dozen kinds for a bad file
            cause = " ".join(str(error).split())
            raise LaunchError(f"Cannot load the tokenizer in {folder}: {cause}") from error
        # Given no vocabulary file, transformers makes a tokenizer of the special tokens alone.
        if not isinstance(tokenizer, PreTrainedTokenizerFast) or (
            tokenizer.vocab_size <= len(tokenizer.all_special_ids)
        ):
            raise LaunchError(f"{folder} has no usable tokenizer.json. Give --tokenizer-path.")
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._longest_token = max(map(len, self._backend.get_vocab()))
        self.eos_token_id: int | None = tokenizer.eos_token_id
        self.template = ChatTemplate(tokenizer, chat_template, tool_call_parser)
        self.token_bytes = TokenBytes(self._backend)
        added = self._backend.get_added_tokens_decoder()
        self.added_token_ids = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)

    def to_json(self) -> str:
        """The tokenizer, for a process that has no transformers."""
        return self._backend.to_str()

    def token_text(self, token_id: int) -> str:
        """A token's name. One that holds part of a character is spelt out, as OpenAI does."""
        data = self.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def decode(self, token_ids: list[int], skip_special_tokens: bool) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=skip_special_tokens)

    def encode_text(
        self, text: str, field: str, max_tokens: int, add_special_tokens: bool = True
    ) -> list[int]:
        if not text:
            raise RequestError(field, "is empty")
        return self._encode(text, field, max_tokens, add_special_tokens)

    def encode_prediction(self, text: str, max_tokens: int) -> list[int]:
        token_ids = self._encode(text, "prediction", max_tokens, add_special_tokens=False)
        if len(token_ids) > max_tokens:
            raise RequestError("prediction", f"{len(token_ids)} tokens cannot fit in {max_tokens}")
        return token_ids

    def encode_chat(self, messages: list[Message], max_tokens: int) -> list[int]:
        text = self.template.render(Chat(messages))
        return self.encode_text(text, "messages", max_tokens, add_special_tokens=False)

    def _encode(
        self, text: str, field: str, max_tokens: int, add_special_tokens: bool
    ) -> list[int]:
        if self._cannot_fit(text, max_tokens):
            raise RequestError(field, f"{len(text)} characters cannot fit in {max_tokens} tokens")
        return self._ids(text, add_special_tokens)

    def _cannot_fit(self, text: str, max_tokens: int) -> bool:
        """Tokenizing megabytes takes seconds and gigabytes, so a long text is counted in slices."""
        if len(text) > max_tokens * self._longest_token:
            return True
        if len(text) <= max(max_tokens * _USUAL_CHARACTERS_PER_TOKEN, _SLICE_CHARACTERS):
            return False
        count = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            count += (
                len(self._ids(text[start : start + _SLICE_CHARACTERS], False)) - _TOKENS_PER_CUT
            )
            if count > max_tokens:
                return True
        return False

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike encode, encode_batch releases the GIL.
        return self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids
