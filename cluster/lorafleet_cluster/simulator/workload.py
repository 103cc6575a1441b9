"""Requests for the simulator: synthetic traffic, and request lengths from a CSV trace."""

import codecs
import csv
import itertools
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

# A request, and its way through a simulated fleet.


@dataclass(frozen=True, slots=True)
class WorkloadRequest:
    adapter: str | None  # None: the base model
    prompt_tokens: int
    output_tokens: int
    rank: int = 16
    arrival_s: float = 0.0  # from the start of its run
    tenant: str = "default"
    weight: float = 1.0


@dataclass(eq=False, slots=True, kw_only=True)
class SimulatedRequest(ScheduledRequest):
    request: WorkloadRequest
    gateway: str
    task: RequestProgress  # the replica's count of it, since the job is the gateway's
    share: Share  # as its replica sees it
    is_measured: bool
    arrived: float
    started: float = 0.0  # in the engine
    first_token: float = 0.0
    ended: float = 0.0
    stage: int = 0  # on its replica: the first of disk, memory, slot and place that it lacks
    gives_up: int | None = None  # the stage that it has been asked to go back to
    backoff: Backoff = NO_BACKOFF
    paused_with: int = 0  # the tokens that it had made when it was last paused
    admitted_with: int = 0  # and when it last got room in the KV cache

    @property
    def first_token_s(self) -> float:
        return self.first_token - self.arrived

    @property
    def per_token_s(self) -> float:
        return (self.ended - self.first_token) / max(self.request.output_tokens - 1, 1)


# Made-up traffic.


@dataclass(frozen=True)
class SyntheticWorkload:
    adapters: int = 2000
    skew: float = 1.0  # the n-th most used adapter gets 1 / n ** skew as much as the first
    burstiness: float = 1.0  # the coefficient of variation of the gaps. 1 is Poisson
    shift_every: int | None = None  # requests after which the adapters' ranking is drawn anew
    ranks: Sequence[int] = (8, 16, 32, 64)  # each equally likely
    lengths: Sequence[tuple[int, int]] = ()  # prompts' and outputs' tokens. If empty, made up

    def requests(self, seed: int) -> Iterator[WorkloadRequest]:
        """Without end, and one a second on average."""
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
    """A stretch of `SyntheticWorkload.requests`, sped up to this many a second."""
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
    """Log-normal, with means near 1,100 tokens in and 200 out."""
    prompt, output = rng.lognormvariate(6.7, 0.8), rng.lognormvariate(5.0, 0.8)
    return min(math.ceil(prompt), 8192), min(math.ceil(output), 1024)


# Request lengths from a CSV file, such as the Azure LLM inference traces.


# Compared without case, spaces or punctuation.
PROMPT_NAMES = {"contexttokens", "prompttokens", "inputtokens", "requesttokens"}
OUTPUT_NAMES = {"generatedtokens", "outputtokens", "completiontokens", "responsetokens"}
HEADER_WITHIN = 20  # lines
# Not 1.000 or 1,000, which could each mean two things.
NUMBER = re.compile(r"\d{1,9}([.,]00?)?|\d([.,]\d+)?[eE]\+?0?\d")
TOTAL = re.compile(r"(grand |sub)?(totals?|sum|mean|average):?", re.IGNORECASE)


def read_lengths(file: Path) -> list[tuple[int, int]]:
    """Each request's tokens in and out. One that has none of either failed, and is left out."""
    try:
        lengths = [pair for pair in _pairs(file, _lines(file)) if all(pair)]
    except csv.Error as error:
        raise ConfigurationError(f"{file} is not a CSV file: {error}.") from None
    if not lengths:
        raise ConfigurationError(f"{file} has no request with tokens both in and out. Add some.")
    return lengths


def _lines(file: Path) -> list[str]:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise ConfigurationError(f"Cannot read {file}: {error.strerror}.") from None
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace").splitlines()


def _pairs(file: Path, lines: list[str]) -> Iterator[tuple[int, int]]:
    start, delimiter, columns = _find_header(file, lines)
    rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    header = next(rows)
    for row in rows:
        if row == header or not "".join(row).strip():
            continue
        place = f"{file}, line {start + rows.line_num}"
        if any(cell.strip() for cell in row[len(header) :]):
            raise ConfigurationError(f"{place} has more cells than the header. Remove the extra.")
        if TOTAL.fullmatch(row[0].strip()):
            raise ConfigurationError(f"{place} sums up other lines. Remove it.")
        counts = []
        for column in columns:
            cell = row[column].strip() if column < len(row) else ""
            if not NUMBER.fullmatch(cell):
                raise ConfigurationError(
                    f"{place}: {header[column].strip()} is {cell[:40]!r}. "
                    "Write a whole number of tokens in digits alone, or remove the line."
                )
            counts.append(round(float(cell.replace(",", "."))))
        yield counts[0], counts[1]


def _find_header(file: Path, lines: list[str]) -> tuple[int, str, list[int]]:
    for number, line in enumerate(lines[:HEADER_WITHIN]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter), [])
            names = [re.sub("[^a-z]", "", cell.lower()) for cell in cells]
            prompts = [n for n, name in enumerate(names) if name in PROMPT_NAMES]
            outputs = [n for n, name in enumerate(names) if name in OUTPUT_NAMES]
            if prompts and outputs:
                if len(prompts + outputs) > 2:
                    raise ConfigurationError(f"{file} has two columns for one count. Remove one.")
                return number, delimiter, prompts + outputs
    raise ConfigurationError(
        f"{file} has no header that names the lengths. Give a CSV file with the columns "
        "prompt_tokens and output_tokens, or ContextTokens and GeneratedTokens."
    )
