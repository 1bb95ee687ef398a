"""What loading a target needs to know of tensor parallelism."""

from collections.abc import Callable
from pathlib import Path
from zlib import crc32

import msgspec

from srt import __version__
from srt.args.server_args import ServerArgs
from srt.distributed.group import Group
from srt.distributed.rendezvous import Settings, meet
from srt.distributed.split_model import SplitModel
from srt.distributed.topology import local_ranks, workers_on_node
from srt.errors import LaunchError
from srt.model_executor.device import Device, open_device
from srt.models.config import ModelConfig
from srt.models.interface import Model
from srt.models.shard import WHOLE, Shard

# What a follower's passes depend on. Any other flag matters on node 0 alone, or may differ.
_SHARED_FLAGS = (
    "tp_size",
    "nnodes",
    "dtype",
    "kv_cache_dtype",
    "quantization",
    "context_length",
    "pytorch_prefill",
    "speculative_num_steps",
    "attention_backend",
)
_UNSHARED_OF_MODEL = ("name", "folder", "eos_token_ids")


class Ranks:
    """One rank, which holds the whole target."""

    shard = WHOLE

    def join(self, part: Model) -> Model:
        """The model that runs a pass on every rank's `part`."""
        return part

    def agree_on_size(self, choose: Callable[[], int]) -> int:
        return choose()

    def largest(self, own: int) -> int:
        return own


ALONE = Ranks()


class SplitRanks(Ranks):
    def __init__(
        self, args: ServerArgs, target: ModelConfig, rank: int, device: Device, folder: Path
    ) -> None:
        """Waits for all the other ranks."""
        rendezvous = meet(args, rank, folder, _settings(args, target, device))
        self.group = Group(rendezvous, rank, args.tp_size, device)
        self.shard = Shard(rank, args.tp_size, self.group.all_reduce)

    def join(self, part: Model) -> Model:
        return SplitModel(part, self.shard, self.group)

    def agree_on_size(self, choose: Callable[[], int]) -> int:
        self.group.all_min(0)  # ranks may share memory, so all weights are loaded before any looks
        return self.group.all_min(choose())

    def largest(self, own: int) -> int:
        return -self.group.all_min(-own)


def open_own_device(args: ServerArgs, rank: int) -> Device:
    ranks = local_ranks(args)
    cards = range(args.base_gpu_id, args.base_gpu_id + len(ranks))
    device = open_device(args.device, cards, ranks.index(rank))
    if device.torch.type == "cpu" and args.base_gpu_id and args.dp_size == 1:
        raise LaunchError("--base-gpu-id chooses a GPU, and the device is the CPU.")
    workers = workers_on_node(args)
    device.share_among(workers, cards[ranks.index(rank)] % workers)
    return device


def _settings(args: ServerArgs, target: ModelConfig, device: Device) -> Settings:
    given = msgspec.structs.asdict(args)
    settings: Settings = {f"--{name.replace('_', '-')}": given[name] for name in _SHARED_FLAGS}
    # People edit config.json, as to add YaRN, and each node has its own.
    model = msgspec.structs.asdict(target) | msgspec.structs.asdict(target.attentions[0])
    model["layers"] = f"{target.num_layers} with the checksum {crc32(repr(target.layers).encode())}"
    for name, value in model.items():
        if name not in _UNSHARED_OF_MODEL:
            settings[f"the model's {name}"] = str(value)
    return settings | {
        "--device": device.torch.type,
        "the fingerprint of the weights": target.fingerprint,
        "Alula's version": __version__,
    }
