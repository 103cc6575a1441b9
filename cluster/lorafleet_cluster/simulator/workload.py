"""Requests for the simulator: synthetic traffic, and request lengths from a CSV trace."""

import csv
import itertools
import json
import math
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.scheduling.view import ScheduledRequest
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.replica.allocator import NO_BACKOFF, Backoff
from lorafleet_store.fleet.load import RequestProgress

# The columns of a trace. They are compared without case, spaces or punctuation.
PROMPT_COLUMNS = {"contexttokens", "prompttokens", "inputtokens", "requesttokens"}
OUTPUT_COLUMNS = {"generatedtokens", "outputtokens", "completiontokens", "responsetokens"}
MAX_HEADER_LINE = 20
# A count in a trace. Not 1.000 or 1,000, which could each mean two things.
NUMBER = re.compile(r"\d{1,9}([.,]00?)?|\d([.,]\d+)?[eE]\+?0?\d")
TOTAL = re.compile(r"(grand |sub)?(totals?|sum|mean|average):?", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class WorkloadRequest:
    """A request as a client sends it: the simulator's input."""

    adapter: str | None  # None: the base model
    prompt_tokens: int
    output_tokens: int
    rank: int = 16
    arrival_s: float = 0.0  # from the start of its run
    tenant: str = "default"
    weight: float = 1.0


@dataclass(eq=False, slots=True, kw_only=True)
class SimulatedRequest(ScheduledRequest):
    """A request's state and times on its way through a simulated fleet."""

    spec: WorkloadRequest
    gateway: str
    progress: RequestProgress  # the replica's token counts. The inherited ones are the gateway's
    share: Share  # as its replica sees it
    is_measured: bool
    arrived: float
    started: float = 0.0  # in the engine
    first_token: float = 0.0
    ended: float = 0.0
    stage: int = 0  # on its replica: the first of disk, memory, slot and place that it lacks
    preempted_to: int | None = None  # the stage that a pending preemption sends it back to
    backoff: Backoff = NO_BACKOFF
    tokens_at_preemption: int = 0  # its output tokens when it was last preempted
    tokens_at_admission: int = 0  # and when it was last admitted to the KV cache

    @property
    def first_token_s(self) -> float:
        return self.first_token - self.arrived

    @property
    def per_token_s(self) -> float:
        return (self.ended - self.first_token) / max(self.spec.output_tokens - 1, 1)


@dataclass(frozen=True)
class SyntheticWorkload:
    """Random traffic over adapters whose popularity follows Zipf's law."""

    adapters: int = 2000
    skew: float = 1.0  # the n-th most used adapter gets 1 / n ** skew as much as the first
    burstiness: float = 1.0  # the coefficient of variation of the gaps. 1 is Poisson
    shift_every: int | None = None  # requests after which the adapters' ranking is drawn anew
    ranks: Sequence[int] = (8, 16, 32, 64)  # each equally likely
    lengths: Sequence[tuple[int, int]] = ()  # prompts' and outputs' tokens. If empty, made up

    def requests(self, seed: int) -> Iterator[WorkloadRequest]:
        """Yield requests without end, at one a second on average."""
        rng = random.Random(seed)
        adapters = [(f"{seed}-{n}", rng.choice(self.ranks)) for n in range(self.adapters)]
        shares = list(itertools.accumulate(n**-self.skew for n in range(1, self.adapters + 1)))
        variance, now = self.burstiness**2, 0.0
        for number in itertools.count(1):
            now += rng.gammavariate(1 / variance, variance)
            [(adapter, rank)] = rng.choices(adapters, cum_weights=shares)
            lengths = rng.choice(self.lengths) if self.lengths else _chat_lengths(rng)
            yield WorkloadRequest(adapter, *lengths, rank, now)
            if self.shift_every and number % self.shift_every == 0:
                rng.shuffle(adapters)


def at_rate(
    requests: Sequence[WorkloadRequest], rate: float, start_s: float = 0
) -> list[WorkloadRequest]:
    """Rescale a stretch of `SyntheticWorkload.requests` to this many a second."""
    first = requests[0].arrival_s if requests else 0
    return [
        WorkloadRequest(
            each.adapter,
            each.prompt_tokens,
            each.output_tokens,
            each.rank,
            start_s + (each.arrival_s - first) / rate,
        )
        for each in requests
    ]


def _chat_lengths(rng: random.Random) -> tuple[int, int]:
    """Draw log-normal lengths, with means near 1,100 tokens in and 200 out."""
    prompt, output = rng.lognormvariate(6.7, 0.8), rng.lognormvariate(5.0, 0.8)
    return min(math.ceil(prompt), 8192), min(math.ceil(output), 1024)


def read_lengths(file: Path) -> list[tuple[int, int]]:
    """Read each request's prompt and output tokens from a CSV file, such as an Azure LLM trace.

    A row with 0 for either is a request that failed, and is left out.
    """
    try:
        lengths = [pair for pair in _parse_rows(file, _read_lines(file)) if all(pair)]
    except csv.Error as error:
        raise ConfigurationError(f"{file} is not a CSV file: {error}.") from None
    if not lengths:
        raise ConfigurationError(f"{file} has no request with tokens both in and out. Add some.")
    return lengths


def _read_lines(file: Path) -> list[str]:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise ConfigurationError(f"Cannot read {file}: {error.strerror}.") from None
    return data.decode(json.detect_encoding(data), errors="replace").splitlines()


def _parse_rows(file: Path, lines: list[str]) -> Iterator[tuple[int, int]]:
    start, delimiter, columns = _find_header(file, lines)
    rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    header = next(rows)
    for row in rows:
        if row == header or not "".join(row).strip():
            continue
        location = f"{file}, line {start + rows.line_num}"
        if any(cell.strip() for cell in row[len(header) :]):
            raise ConfigurationError(
                f"{location} has more cells than the header. Remove the extra."
            )
        if TOTAL.fullmatch(row[0].strip()):
            raise ConfigurationError(f"{location} sums up other lines. Remove it.")
        counts = []
        for column in columns:
            cell = row[column].strip() if column < len(row) else ""
            if not NUMBER.fullmatch(cell):
                raise ConfigurationError(
                    f"{location}: {header[column].strip()} is {cell[:40]!r}. "
                    "Write a whole number of tokens in digits alone, or remove the line."
                )
            counts.append(round(float(cell.replace(",", "."))))
        yield counts[0], counts[1]


def _find_header(file: Path, lines: list[str]) -> tuple[int, str, list[int]]:
    """Return the header's line number, its delimiter, and the prompt and output columns."""
    for number, line in enumerate(lines[:MAX_HEADER_LINE]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter), [])
            names = [re.sub("[^a-z]", "", cell.lower()) for cell in cells]
            prompts = [n for n, name in enumerate(names) if name in PROMPT_COLUMNS]
            outputs = [n for n, name in enumerate(names) if name in OUTPUT_COLUMNS]
            if prompts and outputs:
                if len(prompts + outputs) > 2:
                    raise ConfigurationError(f"{file} has two columns for one count. Remove one.")
                return number, delimiter, prompts + outputs
    raise ConfigurationError(
        f"{file} has no header that names the lengths. Give a CSV file with the columns "
        "prompt_tokens and output_tokens, or ContextTokens and GeneratedTokens."
    )
