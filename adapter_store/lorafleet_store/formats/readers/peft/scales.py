"""Each module's rank and scale, by PEFT's rules for rank_pattern and alpha_pattern."""

import math
import re
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.messages import quoted
from lorafleet_store.formats.readers.peft.config import Config

PATTERN_TIME_LIMIT_S = 3  # of CPU time, so that a busy machine refuses nothing


class Scaling(NamedTuple):
    rank: int
    scale: float


def scalings(config: Config, saved_paths: Iterable[str], warnings: list[str]) -> dict[str, Scaling]:
    """Each module's rank and scale. Call it on the main thread, where a signal can stop a regex."""
    found = {}
    overlap = None
    with _pattern_time_limit():
        rank_patterns = _compile(config.rank_pattern)
        alpha_patterns = _compile(config.alpha_pattern)
        for path in saved_paths:
            ranks = _matches(rank_patterns, path) or [config.r]
            alphas = _matches(alpha_patterns, path) or [config.lora_alpha]
            divisor = math.sqrt(ranks[0]) if config.use_rslora else ranks[0]
            found[path] = Scaling(ranks[0], alphas[0] / divisor)
            if len(set(alphas)) > 1:  # a wrongly chosen rank would show in the tensors
                overlap = path
    if overlap:
        warnings.append(
            f"Several keys of alpha_pattern match {quoted(overlap)}, and the first applies. Older "
            "PEFT releases sort the keys on saving: check that this is the order of training."
        )
    return found


def _matches(patterns: list[tuple[re.Pattern[str], Any]], path: str) -> list[Any]:
    return [value for pattern, value in patterns if pattern.match(path)]


def _compile(patterns: dict[str, Any] | None) -> list[tuple[re.Pattern[str], Any]]:
    try:
        return [(re.compile(rf"(.*\.)?({key})$"), value) for key, value in (patterns or {}).items()]
    except (re.error, OverflowError, RecursionError) as error:
        raise AdapterRefusedError(
            "A key of rank_pattern or alpha_pattern is not a valid regular expression "
            f"({quoted(str(error))}). Mend it in adapter_config.json."
        ) from error


@contextmanager
def _pattern_time_limit() -> Iterator[None]:
    def refuse(*_: object) -> None:
        raise AdapterRefusedError(
            f"Matching rank_pattern and alpha_pattern took over {PATTERN_TIME_LIMIT_S} s. "
            "Use plain module names as their keys."
        )

    previous = signal.signal(signal.SIGVTALRM, refuse)
    signal.setitimer(signal.ITIMER_VIRTUAL, PATTERN_TIME_LIMIT_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
