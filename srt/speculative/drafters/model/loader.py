"""Makes the draft's model from its files."""

from pathlib import Path

import torch

from srt.backends.base import AttentionBackend
from srt.errors import LaunchError
from srt.models.config import ModelConfig
from srt.models.decoder import Decoder
from srt.models.heads.base import HeadParts, Tensors
from srt.models.heads.formats.graft import GraftConfig
from srt.models.heads.learning_folder import LEARNING_MARK
from srt.models.heads.tensor_files import check_token_ids, holds_token_ids, load_weights_only
from srt.models.interface import Model
from srt.models.layer_loader import LayerLoader
from srt.models.precision import choose_precision
from srt.models.weight_cache.entry import CacheEntry
from srt.models.weight_cache.recording import NO_RECORDING, Recording
from srt.speculative.drafters.model.source import DraftSource


class DraftLoader:
    def __init__(
        self,
        source: DraftSource,
        target: ModelConfig,
        backend: AttentionBackend,
        positions: int,
        quantization: str | None,
    ) -> None:
        """`quantization` is the flag's value; with none, the backend's fastest form is used."""
        asked = quantization or next(iter(backend.ops.quantizations), None)
        flag = "--speculative-draft-model-quantization"
        self._low_bit = choose_precision(flag, None if asked == "unquant" else asked, source.model)
        self.source = source
        self.quantization = asked or "unquant"
        self._backend = backend
        self._positions = positions
        self._cache_entry = CacheEntry(
            *(backend, source.model, self._low_bit),
            target=target,
            paths=[Path(it) for it in (source.head_folder, source.token_map) if it],
            settings=(source.head_kind, source.head_fields, source.is_foreign),
        )
        self._token_map = read_token_map(Path(path), target) if (path := source.token_map) else None
        own = head.vocab_size(source.model) if (head := source.head) else source.model.vocab_size
        self._max_tokens = own if source.is_foreign else target.vocab_size
        self.vocab_size = min(
            self._max_tokens, own if self._token_map is None else len(self._token_map)
        )

    def read_weights(self) -> Tensors:
        """A head's own, checked. Quick, so a bad head is refused before the target loads."""
        head, model = self.source.head, self.source.model
        if isinstance(head, GraftConfig) and not self.source.head_folder:
            return head.untrained_tensors(model)
        return head.read_weights(Path(self.source.head_folder), model) if head else {}

    def load(self, weights: Tensors, target: Decoder) -> Model:
        """`build` through the weight cache, for the weights that `read_weights` gave."""
        if (folder := self.source.head_folder) and Path(folder, LEARNING_MARK).exists():
            return self.build(weights, target)  # what clients taught it stays in its own folder
        with self._cache_entry.recording() as recording:
            return self.build(weights, target, recording)

    def build(
        self, weights: Tensors, target: Decoder, recording: Recording = NO_RECORDING
    ) -> Model:
        common = (self.source.model, self._backend, self._positions)
        if head := self.source.head:
            loader = LayerLoader.of(*common, self._low_bit, recording=recording)
            return head.build(HeadParts(loader, weights, target, self._token_map, self._max_tokens))
        return Decoder(
            *common,
            quantization=self._low_bit,
            max_tokens=self._max_tokens,
            recording=recording,
        )


def read_token_map(path: Path, target: ModelConfig) -> torch.Tensor:
    """FR-Spec's file: the ids to draft from. Its script can list the end tokens twice."""
    loaded = load_weights_only(path)
    try:
        token_ids = torch.as_tensor(loaded)
    except (TypeError, ValueError, RuntimeError):
        token_ids = torch.empty(0)
    if token_ids.ndim != 1 or not holds_token_ids(token_ids) or not len(token_ids):
        raise LaunchError(f"{path} must hold a list of token ids.")
    check_token_ids(token_ids, target.vocab_size, str(path))
    return token_ids.long().unique()
