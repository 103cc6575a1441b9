"""What the inference pipeline produces, and every API renders. None of it belongs to a protocol."""

from array import array
from collections.abc import Callable, Iterator, Mapping, MutableSequence, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, get_args

from lorafleet_deployments.protocol import Token
from lorafleet_deployments.runtime.tracing import Stage
from lorafleet_store.fleet.placement import Tier

MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold
LOGPROB_BATCH = 150  # alternatives included; rendering this many takes well under a millisecond
STAGES = get_args(Stage)


@dataclass(slots=True)
class TextDelta:
    text: str


@dataclass(slots=True)
class ReasoningDelta:
    """What a thinking model wrote before its answer, without the tags."""

    text: str


@dataclass(slots=True)
class ToolCall:
    """A whole call, or in a stream its start, with the arguments so far.

    A streamed call ends at the next event that is no `ArgumentsDelta`, or with its answer. The
    arguments of one that the model broke off are left unclosed.
    """

    id: str
    name: str
    arguments: str  # a JSON object, with numbers exactly as the model wrote them


@dataclass(slots=True)
class ArgumentsDelta:
    """More of the latest call's arguments. Only a streamed part has one, as its first event."""

    text: str


Delta = TextDelta | ReasoningDelta | ArgumentsDelta
ContentEvent = Delta | ToolCall


@dataclass(frozen=True, slots=True)
class Finished:
    """The end of an answer. Only a prompt's first answer counts the prompt's tokens."""

    reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int = 0  # of `prompt_tokens`, those that came from the prefix cache
    reasoning_tokens: int = 0  # of `output_tokens`, those of the reasoning and its tags
    stop_string: str | None = None  # the one that ended it


@dataclass(frozen=True, slots=True)
class Offer:
    """What a request would have cost on one replica, in seconds."""

    pool: str
    replica: str
    cost: float
    terms: dict[str, float]
    is_full: bool


@dataclass(frozen=True, slots=True)
class RouteExplanation:
    """Why a gateway chose a replica."""

    gateway: str
    queued_seconds: float
    replica: str
    deciding_term: str
    offers: Sequence[Offer]


@dataclass(slots=True)
class Served:
    """Where and with what an answer was served. inference.proto describes each field."""

    pool: str = ""
    replica: str = ""
    digest: str = ""
    tier: Tier | None = None
    quantization: str = ""
    other_base: str = ""  # in an answer's first and last parts
    route: RouteExplanation | None = None  # in its first part, if the request asked
    seconds: Mapping[Stage, float] | None = None  # in its last part

    @property
    def timings(self) -> dict[str, float]:
        """The seconds in every stage, under the names that the APIs give them."""
        seconds = self.seconds or {}
        return {f"{stage}_seconds": float(seconds.get(stage, 0)) for stage in STAGES}

    def after(self, earlier: "Served") -> "Served":
        """Returns this with what an earlier part of the answer had, and this one lacks."""
        quantization = self.quantization or earlier.quantization
        return replace(self, route=earlier.route, quantization=quantization)


class TokenLogprob(NamedTuple):
    id: int
    logprob: float
    text_offset: int  # in characters, from the start of the whole answer
    top: list[tuple[int, float]]  # (id, log-probability), likeliest first
    rank: int = 0  # only of a prompt's token: 1 for the likeliest


class Logprobs:
    """Tokens' log-probabilities, in flat arrays.

    A reply may hold a million. As objects they would take ten times the memory, and stall the
    event loop in garbage collection.
    """

    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self.token_bytes = token_bytes
        self._ids, self._logprobs = array("i"), array("d")  # each token, then its alternatives
        self._num_top, self._text_offsets, self._ranks = array("i"), array("i"), array("i")

    def __len__(self) -> int:
        return len(self._text_offsets)

    def append(self, token: Token, text_offset: int) -> None:
        self._num_top.append(len(token.top))
        self._text_offsets.append(text_offset)
        self._ranks.append(token.rank)
        for token_id, logprob in ((token.id, token.logprob or 0.0), *token.top):
            self._ids.append(token_id)
            self._logprobs.append(max(logprob, MIN_LOGPROB))

    def extend(self, other: "Logprobs") -> None:
        self._ids += other._ids
        self._logprobs += other._logprobs
        self._num_top += other._num_top
        self._text_offsets += other._text_offsets
        self._ranks += other._ranks

    def batches(self) -> Iterator[list[TokenLogprob]]:
        """Yields the tokens a few at a time, so that a renderer can give way in between."""
        ids, logprobs, batch = self._ids, self._logprobs, []
        start = batch_start = 0
        columns = zip(self._num_top, self._text_offsets, self._ranks, strict=True)
        for num_top, text_offset, rank in columns:
            end = start + 1 + num_top
            top = list(zip(ids[start + 1 : end], logprobs[start + 1 : end], strict=True))
            batch.append(TokenLogprob(ids[start], logprobs[start], text_offset, top, rank))
            if end - batch_start >= LOGPROB_BATCH or end == len(ids):
                yield batch
                batch, batch_start = [], end
            start = end


@dataclass(slots=True)
class CompletionOutput:
    """The next part of one answer in a stream, or else the whole answer."""

    index: int  # its prompt's position times `n`, plus its place among that prompt's answers
    model: str = ""  # what answered: `name@version`, a base's id or a mix
    content: list[ContentEvent] = field(default_factory=list)  # in the order of writing
    token_ids: MutableSequence[int] = field(default_factory=list)
    logprobs: Logprobs | None = None
    # These two are in an answer's first part. A prompt's answers share the very same objects.
    prompt_token_ids: Sequence[int] = ()
    prompt_logprobs: Logprobs | None = None
    served: Served = field(default_factory=Served)
    finished: Finished | None = None  # in its last part
    ended_calls: list[ToolCall] = field(default_factory=list)  # in a stream: each again, once whole

    @property
    def is_first(self) -> bool:
        return bool(self.prompt_token_ids)

    @property
    def text(self) -> str:
        return "".join([each.text for each in self.content if isinstance(each, TextDelta)])

    @property
    def reasoning(self) -> str:
        return "".join([each.text for each in self.content if isinstance(each, ReasoningDelta)])

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [each for each in self.content if isinstance(each, ToolCall)]

    @property
    def more_arguments(self) -> str:
        """What this part adds to the call that an earlier part left open."""
        first = self.content[0] if self.content else None
        return first.text if isinstance(first, ArgumentsDelta) else ""

    def add_text(self, text: str, kind: type[Delta] = TextDelta) -> None:
        """Appends text, to the last event if it continues that."""
        last = self.content[-1] if self.content else None
        if isinstance(last, kind):
            last.text += text
        elif isinstance(last, ToolCall) and kind is ArgumentsDelta:
            last.arguments += text
        elif text:
            self.content.append(kind(text))


class OutputAccumulator:
    """Joins the parts of one answer. It keeps bytes and arrays, and no object for each part."""

    def __init__(self) -> None:
        self._first: CompletionOutput | None = None
        self._content: list[ToolCall | tuple[type[Delta], bytearray]] = []
        self._token_ids = array("i")

    def add(self, part: CompletionOutput) -> None:
        self._token_ids.extend(part.token_ids)
        for event in part.content:
            last = self._content[-1] if self._content else None
            if isinstance(event, ToolCall):
                self._content.append(event)
            elif isinstance(last, tuple) and last[0] is type(event):
                last[1].extend(event.text.encode())
            else:
                self._content.append((type(event), bytearray(event.text.encode())))
        if (first := self._first) is None:
            self._first = part
            return
        if first.logprobs is not None and part.logprobs:
            first.logprobs.extend(part.logprobs)
        if part.finished:
            first.finished, first.served = part.finished, part.served.after(first.served)

    def result(self) -> CompletionOutput:
        assert self._first
        content, self._content = self._content, []
        self._first.token_ids = self._token_ids
        self._first.content = []
        for each in content:
            if isinstance(each, ToolCall):
                self._first.content.append(each)
            else:
                self._first.add_text(each[1].decode(), each[0])
        return self._first
