"""Everything that crosses a process boundary. No message holds a tensor."""

from typing import Literal

import msgspec

from srt.args.server_args import ServerArgs
from srt.managers.stats import RequestStats, ServerStats
from srt.models.config import ModelConfig
from srt.sampling.params import SamplingParams, TokenLogprob
from srt.speculative.drafters.model.auto import Choice
from srt.speculative.drafters.model.source import DraftSource
from srt.speculative.origin import Origin


class Message(msgspec.Struct, tag=True):
    pass


# Launch


class WorkerConfig(Message):
    args: ServerArgs
    target: ModelConfig
    draft: DraftSource | None
    choice: Choice | None = None  # `auto`'s first, if that took no download


class WorkerInfo(Message):
    """What the worker settled on while it loaded."""

    device: str
    dtype: str
    attention_backend: str
    num_slots: int  # usable KV slots, numbered 1 to num_slots; slot 0 takes padding rows
    context_length: int
    chunked_prefill_size: int  # -1 if prompts are never split
    spare_slots: int  # slots beyond its one token that a decoding request can put to use
    resolved_args: dict[str, bool | int | str | None]  # further ServerArgs fields that it chose
    # Usable slots for the target's recurrent states, numbered 1 to num_states: none, or at least 2.
    # Slot 0 is the empty state, and is never written.
    num_states: int = 0
    draft_has_states: bool = False  # the draft is recurrent, so it too has a use for checkpoints
    # Usable slots of the pool of the layers with a window, numbered from 1, if they have one. It
    # holds at least `window_keys` and a chunk.
    num_window_slots: int = 0
    window_keys: int = 0  # of how many of its last computed tokens a request needs those

    @property
    def wants_checkpoints(self) -> bool:
        return self.num_states > 0 or self.num_window_slots > 0 or self.draft_has_states


class SchedulerConfig(Message):
    args: ServerArgs
    worker: WorkerInfo
    tokenizer_json: str


# Tokenizer manager to scheduler, and back


class GenerateRequest(Message):
    request_id: int
    prompt_ids: list[int]
    sampling: SamplingParams
    checkpoints: list[int] = []  # positions worth a state or a window, the most valuable first


class AbortRequest(Message):
    request_id: int


class Finish(msgspec.Struct):
    reason: Literal["stop", "length", "abort", "error"]
    matched: int | str | None = None  # the stop token or string
    message: str | None = None
    is_requests_fault: bool = False  # of an error: the client has to mend it, not the server


class StepTimes(msgspec.Struct):
    """Seconds on the worker's clock. A GPU works behind it, so there `verify` holds most."""

    draft: float = 0  # proposing, and the draft's own prefill
    verify: float = 0  # the target's pass, and drawing tokens
    other: float = 0
    plain: float = 0  # the estimate for this step's pass with no drafts; 0 if there is none


class TracedTree(msgspec.Struct):
    """The nodes that the target verified. Node 0 is the root: the token before the round."""

    token_ids: list[int | None]  # None for a rejected draft that could reveal another's text
    parents: list[int]  # the root is its own
    origins: list[Origin]  # the root's means nothing
    path: list[int]  # the accepted drafts' nodes, from depth 1 down


class RoundTrace(msgspec.Struct):
    """One step that gave tokens, after the cut at the first stop: those of the tree's path, then
    one of the target's own."""

    first_token: int  # its index in the answer
    tree: TracedTree
    times: StepTimes


class RequestOutput(msgspec.Struct):
    """What one step added to an answer."""

    request_id: int
    text: str
    token_ids: list[int]
    stats: RequestStats
    finish: Finish | None = None
    queue_seconds: float | None = None  # until its first admission; in the first output after it
    # Only for a request that asked for them.
    logprobs: list[TokenLogprob] = []  # of token_ids
    text_offsets: list[int] = []  # of token_ids, with logprobs: the characters before each
    prompt_logprobs: list[TokenLogprob] = []  # the next ones
    trace: RoundTrace | None = None
    marker_ends: list[int] = []  # for each new token in marker_ids: the characters up to its end


class StepOutputs(Message):
    outputs: list[RequestOutput]


class StatusRequest(Message):
    flush_cache: bool = False  # first


class DrafterStatus(msgspec.Struct, frozen=True):
    failures: int = 0  # since launch
    is_off: bool = False  # it has failed, and has not yet been tried again


class SchedulerStatus(Message):
    running_requests: int
    waiting_requests: int
    free_slots: int
    cached_slots: int  # held by the radix cache alone, so they can be evicted
    used_slots: int
    totals: ServerStats  # since launch
    waiting_tokens: int = 0  # of the waiting requests
    drafter: DrafterStatus = DrafterStatus()
    # Of recurrent states, as of slots.
    free_states: int = 0
    cached_states: int = 0
    used_states: int = 0
    # And of window slots.
    free_window_slots: int = 0
    cached_window_slots: int = 0
    used_window_slots: int = 0


# Scheduler to worker, and back


class Admission(msgspec.Struct):
    """A request that is new to the worker, or back after a retraction."""

    request_id: int
    token_ids: list[int]  # the prompt, then the answer so far
    prompt_length: int
    # KV of the leading tokens; at least one token is left to compute. With recurrent states, it
    # ends exactly at the state that the first step reads.
    prefix_slots: list[int]
    sampling: SamplingParams  # without its grammar
    first_unscored: int | None = None  # the next prompt position whose logprob is wanted, if any
    grammar_id: int | None = None  # one that the worker has compiled
    checkpoints: list[int] = []  # ascending positions from which later requests may well go on
    window_slots: dict[int, int] = {}  # as in Assignment, for the last of `prefix_slots`


class Assignment(msgspec.Struct):
    """Compute a request's next `num_tokens` tokens that have no KV yet.

    Their KV goes into the first `num_tokens` slots. Any further slots are spare: the worker may use
    them from the first on. Those that it leaves untouched may still hold a cached prefix.

    The recurrent state at position p holds the first p tokens. A step can save the state before
    any token that it computes, and always saves the one before the last. The request's next step
    reads that, and the worker folds in the tokens since. So no state holds an unaccepted token.
    """

    request_id: int
    num_tokens: int
    slots: list[int]
    state: int = 0  # the state slot to read
    saves: dict[int, int] = {}  # position to state slot; no step reads a slot that it writes
    window_slots: dict[int, int] = {}  # for each of `slots`, where layers with a window keep its KV


class StepPlan(Message):
    released: list[int]  # requests to forget, before the admissions are read
    admissions: list[Admission]
    assignments: list[Assignment]
    retracted: list[int] = []  # those of `released` that have not ended
    forget_texts: bool = False  # drop what drafters share between requests
    tokenizer_json: str | None = None  # sent once, before any grammar
    new_grammars: dict[int, str] = {}  # by id, to compile beside this step and later ones
    dropped_grammars: list[int] = []


class Progress(msgspec.Struct):
    """The outcome of one assignment."""

    request_id: int
    token_ids: list[int]  # new tokens; none until the last known token has been computed
    # KV of the assigned tokens and then of token_ids[:-1], in order. The other slots are free.
    # The last known token is left to compute again if its grammar's mask was not ready.
    kept_slots: list[int]
    error: str | None = None  # the request failed; it has no new tokens and keeps no new slots
    draft_depths: list[int] = []  # of each proposed draft, from 1
    draft_origins: list[Origin] = []  # of each proposed draft
    accepted_origins: list[Origin] = []  # of token_ids[:-1]
    is_requests_fault: bool = False  # as in Finish
    untouched_slots: int = 0  # nothing was written to this many of the last spare slots
    # Only for a request that asked for them.
    logprobs: list[TokenLogprob] = []  # of token_ids
    prompt_logprobs: list[TokenLogprob] = []  # from Admission.first_unscored on
    tree: TracedTree | None = None


class StepResult(Message):
    progress: list[Progress]  # in the order of the assignments
    times: StepTimes = msgspec.field(default_factory=StepTimes)
    drafter: DrafterStatus = DrafterStatus()
    compiled_grammars: list[int] = []  # since the last result, those that failed included
