"""From the bytes of a streamed completion, and when they came, to its tokens and their times."""

import io
import json
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from typing import Any, cast

from lorafleet.errors import LorafleetError


@dataclass(frozen=True)
class Recording:
    sent: float
    data: bytes  # the whole HTTP response
    arrivals: list[tuple[int, float]]  # (bytes so far, when)

    @property
    def is_accepted(self) -> bool:
        return self.data[8:13] == b" 200 "


@dataclass(frozen=True)
class Answer:
    sent: float
    times: list[float]  # of each chunk that held tokens, which may be several
    num_tokens: int
    token_ids: list[int]  # empty if the server does not give them
    text: str
    tier: str | None  # where the adapter was found, if the server says

    @property
    def first_token_s(self) -> float:
        return self.times[0] - self.sent


def read_answer(recording: Recording, num_tokens: int) -> Answer:
    """Raises unless the server made exactly this many tokens."""
    token_ids: list[int] = []
    times, text, tier, counted = [], "", None, None
    try:
        for when, chunk in _chunks(recording):
            if error := chunk.get("error"):
                raise LorafleetError(f"An answer broke off: {_message(error)}")
            for choice in chunk["choices"]:
                ids = choice.get("token_ids")
                # Without ids, only a chunk that does nothing but end the answer holds no token.
                if ids or (ids is None and (choice["text"] or not choice.get("finish_reason"))):
                    times.append(when)
                token_ids += ids or []
                text += choice["text"]
            tier = (chunk.get("served") or {}).get("tier") or tier
            counted = (chunk.get("usage") or {}).get("completion_tokens", counted)
    except (HTTPException, ValueError, KeyError, TypeError, AttributeError) as error:
        raise LorafleetError(
            f"The reply was cut short, or is not a stream of completions ({type(error).__name__}). "
            "Check that the URL is the server's HTTP address."
        ) from None
    delivered = len(token_ids) or (len(times) if counted is None or not times else counted)
    if wrong := {delivered, counted} - {None, num_tokens}:
        raise LorafleetError(
            f"An answer had {wrong.pop()} tokens, not {num_tokens}. The server must honour "
            "ignore_eos, and its context must hold the prompt and the answer."
        )
    return Answer(recording.sent, times, num_tokens, token_ids, text, tier)


def _chunks(recording: Recording) -> Iterator[tuple[float, Any]]:
    replay = _Replay(io.BytesIO(recording.data))
    response = HTTPResponse(cast(Any, replay))
    response.begin()
    if response.status != 200:
        body = response.read().decode(errors="replace")
        try:
            body = _message(json.loads(body)["error"])
        except (ValueError, KeyError, TypeError):
            body = body[:200]
        raise LorafleetError(f"The server answered {response.status}: {body}")
    for line in response:
        if line.startswith(b"data:") and (event := line[5:].strip()) != b"[DONE]":
            place = bisect_left(recording.arrivals, replay.tell(), key=lambda each: each[0])
            yield recording.arrivals[place][1], json.loads(event.decode(errors="replace"))


def _message(error: Any) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)


class _Replay(io.BufferedReader):
    """Stands in for a socket, and can still tell its place once the response has closed it."""

    def makefile(self, mode: str) -> "_Replay":
        return self

    def close(self) -> None:
        pass
