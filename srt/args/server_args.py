"""The server's settings, each with its flag. Names and meanings follow SGLang's.

The parser, --help, the config file and an Engine's keywords all derive from these declarations.
None means "choose for me".
"""

from typing import Annotated, Any

import msgspec

from srt.args import values
from srt.args.sampling_flags import SAMPLING_DEFAULTS
from srt.args.values import COUNT, FILE, INDEX, MODEL, NAME, Choice, Flag, Value

LOW_BIT_TYPES = ("sym_int8", "sym_int4", "asym_int4")  # made at load, from any checkpoint
TREE_FIELDS = ("speculative_num_steps", "speculative_eagle_topk", "speculative_num_draft_tokens")
AUTO, OFF = "auto", "none"  # of --speculative-algorithm. ServerArgs holds None for the second
FOREIGN_BACKENDS = ("aiter", "fa3", "fa4", "flashinfer", "intel_amx", "trtllm_mha")  # ignored

_DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "half": "float16",
    "fp16": "float16",
    "float": "float32",
    "fp32": "float32",
}
_DTYPE = Choice("auto", "bfloat16", "float16", "float32", aliases=_DTYPE_ALIASES)
# SGLang's, vLLM's and llama.cpp's names for 8 bits. One form serves them all.
_INT8_KV_NAMES = (
    *("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc", "fp8_per_token_head", "int8_per_token_head"),
    "q8_0",
)
_KV_DTYPE = Choice("auto", "int8", aliases=dict.fromkeys(_INT8_KV_NAMES, "int8"))
_QUANTIZATIONS = (*LOW_BIT_TYPES, "awq", "gptq", "compressed-tensors", "fp8", "mxfp4", "gguf")
# SGLang's name for a GPU kernel stands for the format that the kernel reads.
_KERNEL_FORMATS = {
    "awq_marlin": "awq",
    "gptq_marlin": "gptq",
    "compressed_tensors": "compressed-tensors",
    **dict.fromkeys(("fbgemm_fp8", "w8a8_fp8", "modelopt", "modelopt_fp8"), "fp8"),
    "w8a8_int8": "sym_int8",
}
_QUANTIZATION = Choice(*_QUANTIZATIONS, aliases=_KERNEL_FORMATS)
_DRAFT_QUANTIZATION = Choice(*_QUANTIZATIONS, "unquant", aliases=_KERNEL_FORMATS)
_THREADS = Value("N", lambda it: None if it == "-1" else COUNT(it))  # llama.cpp's -1 is "choose"
_DEFAULTS = Choice("model", "openai", aliases={"auto": "model", "vllm": "openai"})
_LOG_LEVEL = Choice("debug", "info", "warning", "error", "critical")
_TOOL_CALL_PARSER = Choice(
    registry="srt.chat.formats:CALL_FORMATS",
    aliases={"qwen": "hermes", "qwen25": "hermes", "llama3_json": "llama3", "openai": "gpt-oss"},
)
_REASONING_PARSER = Choice(
    "auto",
    "none",
    registry="srt.chat.formats:REASONING_FORMATS",
    aliases={"deepseek_r1": "deepseek-r1", "openai_gptoss": "gpt-oss"},
)
_BACKEND = Choice(registry="srt.backends:BACKENDS", aliases={it: it for it in FOREIGN_BACKENDS})
_ALGORITHM = Choice(
    *(AUTO, OFF, "EAGLE", "EAGLE3", "STANDALONE", "MTP", "DFLASH"),
    registry="srt.speculative.drafters:DRAFTERS",
    aliases={"nextn": "EAGLE", "frozen_kv_mtp": "EAGLE", "off": OFF},
)


class ServerArgs(msgspec.Struct, frozen=True, kw_only=True):
    model_path: Annotated[
        str, Flag("a folder or a hub name", MODEL, aliases=["--model", "-m"], heading="model")
    ]
    tokenizer_path: Annotated[str | None, Flag("default: the model's", MODEL)] = None
    revision: Annotated[str | None, Flag("a branch, tag or commit on the hub", NAME)] = None
    trust_remote_code: Annotated[bool, Flag("let the tokenizer run its own code")] = False
    context_length: Annotated[int | None, Flag("most tokens in prompt and answer", COUNT)] = None
    dtype: Annotated[str, Flag("the type of weights and KV", _DTYPE)] = "auto"
    kv_cache_dtype: Annotated[str, Flag("int8 halves KV's memory", _KV_DTYPE)] = "auto"
    device: Annotated[str | None, Flag("default: detected", Choice("cpu", "xpu", "cuda"))] = None
    threads: Annotated[
        int | None, Flag("of each worker; default: the cores allowed", _THREADS, aliases=["-t"])
    ] = None
    random_seed: Annotated[int | None, Flag("for unseeded requests", values.SEED)] = None
    quantization: Annotated[
        str | None, Flag("default: as the checkpoint is", _QUANTIZATION, aliases=["-q"])
    ] = None
    load_format: Annotated[str, Flag("of weights", Choice("auto", "safetensors", "gguf"))] = "auto"

    host: Annotated[
        str, Flag("where to listen", values.ADDRESS, never_empty=True, heading="server")
    ] = "127.0.0.1"
    port: Annotated[int, Flag("0 takes a free one", values.integer(0, 65535))] = 30000
    served_model_name: Annotated[str | None, Flag("default: the model path", NAME)] = None
    log_level: Annotated[str, Flag("the lowest that is shown", _LOG_LEVEL)] = "info"
    enable_metrics: Annotated[bool, Flag("serve /metrics for Prometheus")] = False
    stream_interval: Annotated[int, Flag("fewest tokens in a streamed chunk", COUNT)] = 1
    incremental_streaming_output: Annotated[bool, Flag("/generate streams deltas")] = False
    sampling_defaults: Annotated[str, Flag("for chat", _DEFAULTS)] = "model"
    preferred_sampling_params: Annotated[
        dict[str, Any] | None, Flag("defaults for every request", SAMPLING_DEFAULTS, exact=True)
    ] = None
    watchdog_timeout: Annotated[float, Flag("for a step", values.TIMEOUT)] = 300
    shutdown_timeout: Annotated[float, Flag("for open requests, after SIGTERM", values.DELAY)] = 25

    api_key: Annotated[
        tuple[str, ...],
        Flag("for `Authorization: Bearer KEY`", values.KEY, never_empty=True, heading="access"),
    ] = ()
    admin_api_key: Annotated[
        str | None, Flag("may flush, and abort any request", values.KEY, never_empty=True)
    ] = None
    allowed_origins: Annotated[tuple[str, ...], Flag("sites that may call", values.ORIGIN)] = ()
    allowed_hosts: Annotated[tuple[str, ...], Flag("the server's other names", values.HOST)] = ()
    # These two lower a guard, so they are spelt in full.
    trusted_proxies: Annotated[
        tuple[str, ...], Flag("their X-Forwarded-For counts", values.NETWORK, exact=True)
    ] = ()
    enable_cache_sharing: Annotated[
        bool,
        Flag("callers share cached prefixes, so each can probe the others' prompts", exact=True),
    ] = False

    chat_template: Annotated[str | None, Flag("a file or a name", FILE, heading="chat")] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any] | None, Flag("variables for the template", values.JSON_OBJECT, exact=True)
    ] = None
    tool_call_parser: Annotated[str | None, Flag("default: detected", _TOOL_CALL_PARSER)] = None
    reasoning_parser: Annotated[str, Flag("sets reasoning apart", _REASONING_PARSER)] = "auto"

    mem_fraction_static: Annotated[
        float | None, Flag("for weights and KV", values.FRACTION, heading="memory and scheduling")
    ] = None
    max_total_tokens: Annotated[int | None, Flag("KV slots", COUNT)] = None
    swa_full_tokens_ratio: Annotated[
        float | None, Flag("KV slots of layers with a window, over the others'", values.FRACTION)
    ] = None
    max_mamba_cache_size: Annotated[
        int | None,
        Flag("recurrent states, for a model that has them", values.integer(2, values.MAX_COUNT)),
    ] = None
    disable_radix_cache: Annotated[bool, Flag("do not reuse prefixes")] = False
    max_running_requests: Annotated[int, Flag("further requests wait", COUNT)] = 48
    max_queued_requests: Annotated[int | None, Flag("further requests get a 503", COUNT)] = None
    chunked_prefill_size: Annotated[
        int | None,
        Flag("most prompt tokens in a step; -1 never splits a prompt", values.CHUNK_SIZE),
    ] = None

    tp_size: Annotated[
        int,
        Flag(
            "ranks of a model", COUNT, aliases=["--tensor-parallel-size", "-tp"], heading="devices"
        ),
    ] = 1
    dp_size: Annotated[int, Flag("replicas", COUNT, aliases=["--data-parallel-size", "-dp"])] = 1
    nnodes: Annotated[int, Flag("machines that share the --tp-size ranks", COUNT)] = 1
    node_rank: Annotated[int, Flag("this machine's number; node 0 serves HTTP", INDEX)] = 0
    dist_init_addr: Annotated[
        str | None, Flag("an address of node 0", Value("HOST:PORT"), aliases=["--nccl-init-addr"])
    ] = None
    base_gpu_id: Annotated[int, Flag("the first device to use", INDEX)] = 0

    attention_backend: Annotated[
        str | None, Flag("default: the device's own", _BACKEND, heading="kernels and graphs")
    ] = None
    enable_deterministic_inference: Annotated[
        bool, Flag("the default; giving it refuses settings whose text depends on the batch")
    ] = False
    pytorch_prefill: Annotated[
        bool, Flag("PyTorch's products for over 32 rows on a GPU; the text may then vary")
    ] = False
    disable_cuda_graph: Annotated[bool, Flag("capture no graphs, on any device")] = False
    cuda_graph_max_bs: Annotated[
        int | None, Flag("largest graph batch", COUNT, aliases=["--cuda-graph-max-bs-decode"])
    ] = None

    speculative_algorithm: Annotated[
        str | None,
        Flag(
            "default: by the draft, or else auto for `alula serve` and none for launch_server",
            _ALGORITHM,
            heading="speculation",
        ),
    ] = None
    speculative_draft_model_path: Annotated[
        str | None, Flag("a head or a small model", MODEL, aliases=["--speculative-draft-model"])
    ] = None
    speculative_draft_model_revision: Annotated[str | None, Flag("as --revision", NAME)] = None
    speculative_draft_model_quantization: Annotated[
        str | None, Flag("default: chosen", _DRAFT_QUANTIZATION)
    ] = None
    speculative_draft_tensor_parallel_size: Annotated[int | None, Flag("only 1", COUNT)] = None
    speculative_token_map: Annotated[
        str | None, Flag("FR-Spec's ids, for EAGLE-1/2 and MTP", FILE)
    ] = None
    speculative_online_learning: Annotated[
        str | None, Flag("train the head while idle, and keep it here", Value("DIR"))
    ] = None
    speculative_num_steps: Annotated[int | None, Flag("the tree's depth", COUNT)] = None
    speculative_eagle_topk: Annotated[int | None, Flag("the tree's width", COUNT)] = None
    speculative_num_draft_tokens: Annotated[int | None, Flag("nodes, with the root", COUNT)] = None
    speculative_max_model_len: Annotated[
        int | None, Flag("longer requests get no drafts", COUNT)
    ] = None
    speculative_ngram_min_match: Annotated[
        int,
        Flag(
            "the shortest match that counts, in tokens",
            COUNT,
            aliases=["--speculative-ngram-min-match-window-size", "--ngram-prompt-lookup-min"],
        ),
    ] = 1
    speculative_ngram_max_match: Annotated[
        int,
        Flag(
            "a longer match counts as this long",
            COUNT,
            aliases=[
                "--speculative-ngram-max-match-window-size",
                "--speculative-ngram-max-trie-depth",
                "--ngram-prompt-lookup-max",
            ],
        ),
    ] = 16
    speculative_ngram_capacity: Annotated[int, Flag("contexts kept across requests", COUNT)] = (
        200_000
    )


SERVER_FLAGS = values.declared_flags(ServerArgs)
# These are kept out of logs, errors and replies.
SECRET_FIELDS = [name for name, flag in SERVER_FLAGS.items() if flag.value is values.KEY]
