"""What the SDK takes and returns. Fields are named as in the wire contract."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal, NotRequired, Protocol, TypedDict

from lorafleet.errors import LorafleetError

# Conversations, options and answers.


FinishReason = Literal["stop", "length", "tool_calls"]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]  # before or after sampling options
Tier = Literal["slot", "host", "disk", "store"]  # nearest to the engine first


class Tool(TypedDict):
    """A function that the model may call. The chat template gets any other keys too."""

    name: str
    description: NotRequired[str]
    parameters: NotRequired[Mapping[str, Any]]  # a JSON schema; default: it takes none
    strict: NotRequired[bool]  # hold its calls to the schema even where none is forced


class NamedTool(TypedDict):
    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object, as text


@dataclass(frozen=True)
class ToolCallDelta:
    """A piece of a streamed call."""

    id: str  # the same in all its pieces, and in the whole call
    name: str  # in the first piece
    arguments: str  # more of their text


class Message(TypedDict):
    role: str  # "system", "user", "assistant" or "tool"
    content: NotRequired[str]  # may be left out beside `tool_calls`
    tool_calls: NotRequired[Sequence[ToolCall | Mapping[str, str]]]  # that the assistant made
    tool_call_id: NotRequired[str]  # the call that a tool's message answers
    name: NotRequired[str]  # the speaker's, or the tool's
    reasoning_content: NotRequired[str]  # what the assistant thought first


class ScaledAdapter(TypedDict):
    """One term of a weighted sum of adapters."""

    name: str  # `support` or `support@3`
    scale: NotRequired[float]  # zero and negative too; default: 1


class StructuredOutputs(TypedDict, total=False):
    """The form of a whole answer. Give exactly one of these."""

    regex: str
    choice: Sequence[str]
    grammar: str  # in GBNF, with a rule named `root`


class GenerationOptions(TypedDict, total=False):
    """The options of a generation. One that is None takes the model's default, or the one here."""

    adapters: Sequence[ScaledAdapter] | None  # added to the model, as an exact weighted sum
    max_tokens: int | None  # default: as many as the context has room for
    min_tokens: int | None  # nothing stops the answer sooner
    temperature: float | None  # 0 is greedy; default: 1
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None  # the answer ends before the first of these
    stop_token_ids: Sequence[int] | None
    include_stop_str_in_output: bool | None
    add_generation_prompt: bool | None  # default: unless the final message is continued
    continue_final_message: bool | None  # the answer goes on from a chat's last message
    add_special_tokens: bool | None  # such as BOS; default: to a text, but not to a chat
    truncate_prompt_tokens: int | None  # keep only the last so many; -1: as many as fit
    skip_special_tokens: bool | None  # default: the base's, but not those that an adapter added
    chat_template_kwargs: Mapping[str, Any] | None  # variables for the chat template
    reasoning_effort: str | None  # "none" switches thinking off
    return_prompt_token_ids: bool | None
    logprobs: int | None  # report log-probabilities, with this many alternatives for each token
    prompt_logprobs: int | None  # the same, for the prompt's tokens
    logprobs_mode: LogprobsMode | None  # of the answer's tokens; default: "raw_logprobs"
    ignore_eos: bool | None
    explain: bool | None  # say in `served.route` why the request went where it did
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None  # token id -> what is added to its logit
    echo: bool | None  # begin the text with the prompt's; not for a chat
    json_schema: Mapping[str, Any] | None  # the answer is JSON that fits it
    structured_outputs: StructuredOutputs | None
    tools: Sequence[Tool] | None
    tool_choice: ToolChoice | None  # default: "auto"
    parallel_tool_calls: bool | None  # default: True
    exclude_tools_when_tool_choice_none: bool | None  # from the prompt; default: True
    user: str | None  # your own name for your user, who stays on one side of a split alias
    cache_salt: str | None  # only requests with the same salt share cached prefixes
    priority: int | None  # of your tenant's queued requests, those with the lowest go first
    timeout: float | None  # seconds for the whole answer, with retries; default: the client's


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability: the model's own, unless `logprobs_mode` asks for another."""

    token_id: int
    text: str
    logprob: float
    top: list["TokenLogprob"]  # the likeliest tokens at this position, likeliest first
    utf8: bytes  # may be part of a character, which `text` shows as U+FFFD
    text_offset: int  # where it begins in the whole answer's text, in characters; 0 in `top`
    rank: int = 0  # only of a prompt's token: 1 if it was the likeliest


@dataclass(frozen=True)
class Usage:
    """An answer's tokens. A prompt counts only in its first answer, so these add up to the bill."""

    prompt_tokens: int
    output_tokens: int
    cached_tokens: int = 0  # of `prompt_tokens`, those that came from the prefix cache
    reasoning_tokens: int = 0  # of `output_tokens`, those of the reasoning and its tags


@dataclass(frozen=True)
class Offer:
    """What a request would cost on one replica, in seconds of delay to itself and to others."""

    pool: str
    replica: str
    cost: float
    terms: dict[str, float]  # the parts of the cost, for people to read
    is_full: bool  # it could not be chosen


@dataclass(frozen=True)
class Route:
    """How a gateway chose a replica."""

    gateway: str
    queued_seconds: float
    replica: str
    deciding_term: str  # empty if there was a tie, or no other could take the request
    offers: list[Offer]  # for an operator: the chosen one, and then the cheapest few others


@dataclass(frozen=True)
class Timings:
    """Where an answer's time went, one stage after another."""

    queued_seconds: float
    slot_wait_seconds: float  # until the replica had room for the adapter
    fetch_seconds: float  # from the blob store to the replica's disk
    load_seconds: float  # from there into the engine
    prefill_seconds: float
    decode_seconds: float


@dataclass(frozen=True)
class Served:
    """Where and with what a request was served. A base model has no digest and no tier."""

    pool: str
    replica: str
    digest: str
    tier: Tier | None
    quantization: str  # empty unless the pool or its checkpoint is quantized
    route: Route | None  # only with `explain`, and in a stream only in the first part
    timings: Timings | None  # in a stream only in an answer's last part
    other_base: str = ""  # how its trainer's base differs from this one, if its push accepted that


@dataclass(frozen=True)
class Generation:
    """An answer, or a part of a streamed one. Only the last part has a finish reason and usage."""

    request_id: str
    model: str  # what answered: `name@version`, a base model's id, or a mix
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob]
    finish_reason: FinishReason | None
    usage: Usage | None
    served: Served | None
    index: int  # which answer: its prompt's position times `n`, plus its place among that prompt's
    tool_calls: list[ToolCall]  # each is whole, even in a stream
    prompt_logprobs: list[TokenLogprob]  # if asked for; the first token's reads 0
    reasoning_content: str = ""  # what a thinking model wrote before `text`
    prompt_token_ids: list[int] = field(default_factory=list)  # if asked, in a prompt's first part
    tool_call_deltas: list[ToolCallDelta] = field(default_factory=list)  # in a stream, as made


# Adapters, their versions and their aliases.


Acceptable = Literal["other-base"]  # what a push may be told to serve, and not refuse
MergeMethod = Literal["sum", "svd", "ties", "dare"]
OriginKind = Literal["upload", "memory", "uri", "merge"]
PullFormat = Literal["peft", "gguf", "litert", "original"]
PushState = Literal["running", "succeeded", "failed"]

OnProgress = Callable[[int, int], object]  # bytes sent so far, bytes in all


class TorchModule(Protocol):
    """A model with a PEFT adapter, which DDP or torch.compile may have wrapped."""

    def named_parameters(self) -> Any: ...


class PeftConfig(Protocol):
    def to_dict(self) -> Any: ...


class Tokenizer(Protocol):
    """A tokenizer or a processor of transformers'."""

    def save_pretrained(self, save_directory: str, /) -> Any: ...


AdapterSource = str | os.PathLike[str] | TorchModule | Mapping[str, Any]  # last, a state dict
AdapterConfig = PeftConfig | Mapping[str, Any]  # a mapping is as in adapter_config.json


@dataclass(frozen=True, kw_only=True)
class Defaults:
    """What a version's requests get where they set nothing themselves."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    max_tokens: int | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    system_prompt: str | None = None  # for a chat that has none; in a push, "" drops its files' own


@dataclass(frozen=True, kw_only=True)
class Retention:
    """Which versions outlast a push. One stays if any field keeps it. With none set, all stay."""

    keep_last: int | None = None  # this many of the newest
    keep_every: int | None = None  # those whose number is a multiple of this
    keep_for: timedelta | None = None  # those that are younger than this


@dataclass(frozen=True)
class Origin:
    """Where a version came from. A key that may not manage every adapter gets only `kind`."""

    kind: OriginKind | None = None
    uri: str = ""
    recipe: str = ""  # of a merge, for people to read
    actor: str = ""  # the key that made it, as the audit log names it


@dataclass(frozen=True)
class Version:
    """An immutable version of an adapter."""

    name: str
    number: int
    base: str
    digest: str
    rank: int
    size_bytes: int
    warnings: list[str]
    create_time: datetime
    other_base: str = ""  # how its trainer's base differs from `base`, if its push accepted that
    defaults: Defaults = field(default_factory=Defaults)  # its own, which go over the base's
    labels: dict[str, str] = field(default_factory=dict)
    origin: Origin = Origin()


@dataclass(frozen=True)
class Alias:
    name: str  # `support` or `support@canary`
    weights: dict[int, float]  # version number -> its share of the traffic; they add up to 1
    previous: int  # the version that a rollback would go to; 0 if there is none


@dataclass(frozen=True)
class Adapter:
    name: str
    current: Version | None  # gets most of the bare name's traffic; None until one is promoted
    versions: list[Version]  # oldest first; empty in a listing
    aliases: list[Alias]  # the bare name's comes first
    retention: Retention | None = None  # None: every version is kept


@dataclass(frozen=True)
class Merged:
    version: Version
    relative_error: float  # of its weight updates, against the exact sum's


@dataclass(frozen=True)
class Push:
    name: str
    state: PushState | None
    version: int  # the version's number, if the push succeeded
    error: str  # the cause, if it failed


@dataclass(frozen=True)
class PushResult:
    """How one entry of a folder fared. It has either a version or an error."""

    name: str
    version: Version | None
    error: LorafleetError | None


# Base models, pools and replicas.


@dataclass(frozen=True)
class PoolLimits:
    name: str
    max_rank: int
    max_adapter_bytes: int
    context_length: int  # prompt and answer together; 0 until the base's first replica starts
    dtype: str
    quantization: str
    has_fixed_set: bool  # it serves only adapters that the operator has named


@dataclass(frozen=True)
class Base:
    id: str
    commit: str  # empty for a folder
    pools: list[PoolLimits]


@dataclass(frozen=True)
class HeldAdapter:
    digest: str
    model: str  # `name@version`, if one of the caller's own aliases points at it
    tier: Tier | None
    requests: int  # running or waiting


@dataclass(frozen=True)
class ReplicaStatus:
    id: str
    requests: int  # running or waiting
    adapters: list[HeldAdapter]
    counters: dict[str, int]
    slots: int
    is_cordoned: bool


@dataclass(frozen=True)
class ReplicaStart:
    """A replica's start that is under way, or has failed."""

    replica: str
    stage: str
    age_seconds: float  # since it began
    idle_seconds: float  # since it last made progress, or failed
    error: str  # empty while it is under way


@dataclass(frozen=True)
class PoolStatus:
    """One base model on one kind of hardware with one engine."""

    name: str
    base: str
    hardware: str
    engine: str
    min_replicas: int
    max_replicas: int
    replicas: list[ReplicaStatus]
    starts: list[ReplicaStart] = field(default_factory=list)


@dataclass(frozen=True)
class KeptAdapter:
    tenant: str
    model: str
    copies: int  # how many are wanted
    warm_copies: int


@dataclass(frozen=True)
class FleetStatus:
    pools: list[PoolStatus]
    kept: list[KeptAdapter]
    redis_write_refusal: str = ""  # why Redis refuses writes; empty while it takes them


# Tenants, their keys, and the records of what they did.


Quota = Literal[
    "requests_per_minute", "tokens_per_minute", "concurrent_requests", "adapters", "stored_bytes"
]
Scope = Literal["infer", "manage", "admin"]  # none implies another
TenantState = Literal["active", "suspended", "deleting"]


class TenantSettings(TypedDict, total=False):
    """A tenant's settings. One that is None or left out stays as it is, or takes its default."""

    weight: float | None  # its share of a full fleet, against other tenants'
    sources: str | Sequence[str] | None  # all the s3:// and gs:// prefixes that it may push from
    max_mixes: int | None  # how many different ones it may use within a minute
    quotas: Mapping[Quota, int | None] | None  # here, None lifts that quota


@dataclass(frozen=True)
class Tenant:
    name: str
    weight: float  # its share of a full fleet, against other tenants'
    sources: list[str]  # the s3:// and gs:// prefixes under which it may push from
    max_mixes: int  # how many different ones it may use within a minute
    state: TenantState | None
    quotas: dict[Quota, int]  # one that is not here is unlimited
    adapters: int  # what it has now, as its quotas count them
    stored_bytes: int
    create_time: datetime


@dataclass(frozen=True)
class Key:
    id: str  # names it in the audit log, and is no secret
    tenant: str
    scopes: list[Scope]
    adapter: str  # the only one that it may use; empty for any
    label: str
    create_time: datetime
    expire_time: datetime | None


@dataclass(frozen=True)
class NewKey:
    key: Key
    secret: str = field(repr=False)  # given only this once


@dataclass(frozen=True)
class UsageRow:
    """What one tenant used of one version in one hour."""

    hour: datetime
    tenant: str
    base: str
    adapter: str  # a name or a mix; empty for the base model alone
    version: int  # 0 for a mix or a base model
    requests: int
    prompt_tokens: int
    output_tokens: int
    is_batch: bool = False  # whether batch jobs used it; they have rows of their own


@dataclass(frozen=True)
class AuditEvent:
    time: datetime
    tenant: str  # whose data was changed
    actor: str  # the key that did it, as `TENANT/ID`
    action: str  # such as `version.push` or `key.revoke`
    target: str
    detail: str  # for people to read


# Batch jobs.


MAX_FILE_BYTES = 512 << 20  # of a file of requests

FilePurpose = Literal["batch", "batch_output"]
BatchStatus = Literal[
    "validating", "in_progress", "cancelling", "completed", "cancelled", "expired", "failed"
]


@dataclass(frozen=True)
class File:
    """A batch job's input, answers or errors, as JSON Lines."""

    id: str
    filename: str
    purpose: FilePurpose
    size_bytes: int
    create_time: datetime
    expire_time: datetime


@dataclass(frozen=True)
class Batch:
    """A job that answers a file of requests in the fleet's idle capacity."""

    id: str
    status: BatchStatus
    endpoint: str  # the route that every row is for, such as `/v1/chat/completions`
    completion_window: str  # such as `24h`
    input_file_id: str
    output_file_id: str  # empty until the job has ended, and if no row was answered
    error_file_id: str  # likewise, for the rows that failed
    total_rows: int
    completed_rows: int
    failed_rows: int
    prompt_tokens: int  # billed so far
    output_tokens: int
    cached_tokens: int  # of the prompt tokens
    reasoning_tokens: int  # of the output tokens
    metadata: dict[str, str]
    error: str  # why the job as a whole has failed
    create_time: datetime
    expire_time: datetime  # when its completion window closes
    start_time: datetime | None
    cancel_time: datetime | None
    end_time: datetime | None
