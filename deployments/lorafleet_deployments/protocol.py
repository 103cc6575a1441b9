"""What gateways, replicas and engines pass to each other, and the interface of an engine.

`tests/deployments/engines/conformance` holds every engine to it.
"""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, TypeVar

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.fairness.policy import Share
from lorafleet_store.fleet.load import Group, ReplicaLimits
from lorafleet_store.option_types import Bounds, Probability, RepetitionPenalty, Temperature

FinishReason = Literal["stop", "length"]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]
LoraTarget = Literal["embedding", "head", "experts"]  # kinds of `Module`, besides linear layers
Penalty = Annotated[float, Bounds(ge=-2, le=2)]
QuantizationName = Literal["int8", "int4"]
Prepared = TypeVar("Prepared")

PREPARING_THREADS = 2  # few, since each keeps a malloc arena as large as an adapter


@dataclass(frozen=True)
class EngineSettings:
    model: Path  # a folder with the base's configuration and weights
    device: str  # torch's name for it
    dtype: str
    slots: int | None  # None: as many as the engine can afford
    max_rank: int
    context_length: int
    threads: int  # CPU cores for the whole replica
    max_requests: int = 256
    tensor_parallel: int = 1
    lora_on: frozenset[LoraTarget] = frozenset()  # what slots cover besides linear layers
    speculative_tokens: int = 0  # drafted by prompt lookup, for each answer in a step
    quantization: QuantizationName | None = None  # of the weights, as they are loaded
    kv_cache_bytes: int | None = None  # None: the engine chooses
    adapter_bytes: int = 0  # of the canonical files that may be prepared at once
    options: Mapping[str, Any] = field(default_factory=dict)  # the engine's own
    checks_dir: Path | None = None  # where an engine remembers the models that it has checked

    def number(self, option: str, default: float) -> float:
        """Return one of `options` that must be a number."""
        value = self.options.get(option) or default
        try:
            return float(value)
        except (TypeError, ValueError):
            raise ConfigurationError(f"The option {option} is no number: {value!r}.") from None


@dataclass(frozen=True)
class ReasoningTags:
    """Free text in tags, which may come before an answer."""

    opening: str
    closing: str
    is_open: bool = False  # the prompt ends with the opening tag. Or else the model may write it
    tokens: tuple[tuple[int, str], ...] = ()  # the ids of those tags that are a token each
    answer_opening: str = ""  # follows the closing tag, unless a call does

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opening, self.closing, self.answer_opening


@dataclass(frozen=True)
class CallSyntax:
    """Free text with tool calls in it. The schema has each tool's arguments in `$defs`, by number.

    Calls are `opening`, `before`, then for each a head, its arguments and `tail`, and `closing`. In
    all but `opening`, a space stands for a little space or none, and `*` for a few words or none.
    """

    opening: str  # empty: calls can only begin the answer
    heads: tuple[str, ...]  # one for each tool
    tail: str = ""
    before: str = ""
    between: str | None = None  # None: each call has an opening of its own
    closing: str = ""
    tokens: tuple[tuple[int, str], ...] = ()  # the ids of those tags that are a token each


@dataclass(frozen=True)
class Grammar:
    """The form of a whole answer that is not JSON."""

    kind: Literal["regex", "choice", "gbnf"]
    text: str  # for a choice, a JSON list of the answers


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are drawn. The gateway fills it in, and it reaches the engine unchanged.

    Each field is also an option of every API, with these ranges, unless the gateway's `request.py`
    lists it as derived. The schema applies first, then biases, penalties, temperature, min-p, top-k
    and top-p.
    """

    temperature: Temperature = 0.0  # 0 is greedy
    top_k: Annotated[int, Bounds(ge=-1)] | None = None  # a caller's 0 or -1 becomes None: all
    top_p: Probability = 1.0
    seed: Annotated[int, Bounds(ge=-(2**63), lt=2**63)] = 0  # noise depends on it and the position
    logprobs: Annotated[int, Bounds(ge=0, le=20)] | None = None  # alternatives; None reports none
    prompt_logprobs: Annotated[int, Bounds(ge=0, le=20)] | None = None  # for the prompt's tokens
    presence_penalty: Penalty = 0.0  # on the answer's tokens
    frequency_penalty: Penalty = 0.0
    repetition_penalty: RepetitionPenalty = 1.0  # on the prompt's too
    logit_bias: tuple[tuple[int, float], ...] = ()  # (id, what is added to its logit)
    json_schema: str | None = None  # as JSON text. A stop token must follow the whole value
    reasoning: ReasoningTags | None = None  # which the schema then applies after
    calls: CallSyntax | None = None  # to whose arguments alone the schema then applies
    min_p: Probability = 0.0
    min_tokens: Annotated[int, Bounds(ge=0)] = 0  # before a stop token, unless only those may come
    grammar: Grammar | None = None  # in place of a schema, and applied as one is
    logprobs_mode: LogprobsMode = "raw_logprobs"  # of the answer's. A prompt's are always raw

    @property
    def reports_processed(self) -> bool:
        """Whether it reports the distribution that is drawn from, in place of the model's own.

        At temperature 0, as in vLLM, that is the one after the schema, biases and penalties.
        """
        return self.logprobs is not None and self.logprobs_mode == "processed_logprobs"

    @property
    def is_constrained(self) -> bool:
        return self.json_schema is not None or self.grammar is not None

    @property
    def tag_tokens(self) -> tuple[tuple[int, str], ...]:
        return tuple(tag for each in (self.reasoning, self.calls) if each for tag in each.tokens)


@dataclass(frozen=True)
class EngineRequest:
    """One answer to generate. Its ids are known to be in the vocabulary, and to fit the context."""

    id: str
    tenant: str
    digest: str | None  # a loaded adapter, or None for the base model
    prompt: tuple[int, ...]
    max_tokens: int  # counts `generated` too
    sampling: SamplingParams = SamplingParams()
    stop_token_ids: frozenset[int] = frozenset()  # one of these is emitted, and ends the answer
    generated: tuple[int, ...] = ()  # delivered by an earlier attempt, and not emitted again
    traceparent: str = ""  # the gateway's span, if it has one. Engines ignore it
    weight: float = 1.0  # its tenant's
    cache_salt: str = ""  # it shares cached prefixes only with requests that have the same
    priority: int = 0  # among its tenant's in the gateway's queue, lowest first. Engines ignore it
    is_background: bool = False  # it gets only what interactive requests leave
    has_stop_strings: bool = False  # the gateway looks for them, and then aborts it
    group: Group | None = None  # a hint that others with this prompt come at the same time

    @property
    def cache_scope(self) -> str:
        """Names the requests with which it may share cached prefixes."""
        if not self.cache_salt:
            return self.tenant
        return f"{self.tenant}:{sha256(self.cache_salt.encode()).hexdigest()}"

    @property
    def share(self) -> Share:
        return Share(self.tenant, self.weight, self.is_background)

    @property
    def is_unhurried(self) -> bool:
        """Whether nobody needs its tokens before its end, so that they can be passed on in bulk."""
        return self.is_background and not self.has_stop_strings

    @property
    def num_input_tokens(self) -> int:
        """The number of tokens that an engine reads before it makes one."""
        return len(self.prompt) + len(self.generated)

    def after(self, tokens: Sequence[int]) -> "EngineRequest":
        """Returns what is left of it once these have been delivered too."""
        if not tokens:
            return self
        # The prompt's log-probabilities came with the first token.
        sampling = replace(self.sampling, prompt_logprobs=None)
        return replace(self, sampling=sampling, generated=(*self.generated, *tokens))


@dataclass(frozen=True)
class Token:
    """A token, with log-probabilities by `logprobs_mode`. One that was ruled out has -inf."""

    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()  # (id, log-probability), likeliest first
    rank: int = 0  # only of a prompt's token: 1 for the likeliest


@dataclass(frozen=True)
class EngineOutput:
    tokens: tuple[Token, ...]  # all that is new since the last output; never empty
    finish_reason: FinishReason | None = None  # set on the last output alone
    prompt: tuple[Token, ...] = ()  # on the first output, if asked for. The first has no logprob
    cached_tokens: int = 0  # on the first output: how many of the prompt's came from the cache


class Engine(Protocol[Prepared]):
    """Holds adapters, and turns token ids into token ids.

    Call every method from one event loop. None of them blocks it.

    The caller owns the slots: it fills at most `limits.slots` of them, loads an adapter before
    it generates with it, and unloads one only when none of its streams is open.
    """

    limits: ReplicaLimits

    async def prepare(self, digest: str, file: Path) -> Prepared:
        """Turn a canonical file into what `load` takes, without holding up running requests.

        The file has a folder to itself, which the engine may write in. Both outlive the result.
        """

    async def load(self, digest: str, prepared: Prepared) -> None:
        """Put an adapter in a slot. A failure leaves the slot free and the engine well."""

    async def unload(self, digest: str) -> None:
        """Free an adapter's slot."""

    def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        """Stream an answer. Closing or cancelling the stream aborts the request.

        An adapter that is not loaded is an error: the base model never answers in its place.
        A schema without a stop token is an InvalidRequestError, as is one that proves too costly.
        An answer goes on from `generated` with the state of its schema and penalties.
        Tenants share the KV cache and each step by weight, as `fairness/batch.py` decides.
        Background requests get what the others leave.
        A slow reader gets fewer, longer outputs, and holds up nobody else.
        """

    def counters(self) -> dict[str, int]:
        """Return figures for operators to read."""

    async def check_health(self) -> None:
        """Raise if the engine can no longer serve."""

    async def close(self) -> None:
        """Fail open streams, and end every thread and process that the engine started."""
