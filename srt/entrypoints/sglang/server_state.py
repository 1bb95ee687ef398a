"""What the engine tells of itself, in SGLang's shapes."""

from datetime import UTC, datetime

import msgspec

from srt import __version__
from srt.args.server_args import SECRET_FIELDS
from srt.entrypoints.sse import Json
from srt.entrypoints.stats import speculation_details
from srt.managers.tokenizer.manager import TokenizerManager


def model_info(manager: TokenizerManager) -> Json:
    args, config = manager.args, manager.model.config
    return {
        "model_path": args.model_path,
        "served_model_name": args.served_model_name,
        "tokenizer_path": args.tokenizer_path,
        "is_generation": True,
        "has_image_understanding": False,
        "has_audio_understanding": False,
        "model_type": config.model_type,
        "architectures": [config.architecture],
    }


async def server_info(manager: TokenizerManager) -> Json:
    state = msgspec.structs.asdict(await manager.status())
    totals, drafter = state.pop("totals"), state.pop("drafter")
    state |= {
        "rounds": totals.rounds,
        "round_tokens": totals.round_tokens,
        "verify_seconds": totals.verify_seconds,
        "prompt_tokens": totals.prompt_tokens,
        "completion_tokens": totals.completion_tokens,
        "cached_tokens": totals.cached_tokens,
    }
    if manager.args.speculative_algorithm:
        state |= {"drafter_off": drafter.is_off, "drafter_failures": drafter.failures}
    if manager.args.speculative_algorithm and totals.rounds:
        state |= {"avg_spec_accept_length": totals.tokens_per_round} | speculation_details(totals)
    flags = msgspec.structs.asdict(manager.args)
    for name in SECRET_FIELDS:
        del flags[name]
    return flags | {
        "reasoning_parser": manager.model.template.reasoning_parser,  # the one in force
        "max_total_num_tokens": manager.info.num_slots,
        "version": __version__,
        "internal_states": [state],
    }


async def loads(manager: TokenizerManager) -> Json:
    status = await manager.status()
    load: Json = {
        "dp_rank": 0,
        "num_running_reqs": status.running_requests,
        "num_waiting_reqs": status.waiting_requests,
        "num_used_tokens": status.used_slots,
        "num_total_tokens": status.used_slots + status.waiting_tokens,
        "max_total_num_tokens": manager.info.num_slots,
        "token_usage": status.used_slots / manager.info.num_slots,
    }
    if manager.args.speculative_algorithm:
        load["speculative"] = {
            "accept_length": status.totals.tokens_per_round or 0.0,
            "accept_rate": status.totals.acceptance_rate or 0.0,
        }
    return {"timestamp": datetime.now(UTC).isoformat(), "version": __version__, "loads": [load]}


async def router_loads(manager: TokenizerManager) -> list[Json]:
    """The older shape, which sglang-router reads."""
    return [
        {
            "dp_rank": load["dp_rank"],
            "num_reqs": load["num_running_reqs"] + load["num_waiting_reqs"],
            "num_waiting_reqs": load["num_waiting_reqs"],
            "num_tokens": load["num_total_tokens"],
        }
        for load in (await loads(manager))["loads"]
    ]
