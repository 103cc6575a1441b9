from hypothesis import given, settings
from hypothesis import strategies as st

from lorafleet_cluster.gateway.events import (
    LOGPROB_BATCH,
    MIN_LOGPROB,
    CompletionOutput,
    Finished,
    Logprobs,
    OutputAccumulator,
    ReasoningDelta,
    Served,
    TextDelta,
    ToolCall,
)
from lorafleet_deployments.protocol import Token

PAIRS = st.tuples(st.integers(0, 2**31 - 1), st.floats(max_value=0, allow_nan=False))
TOKENS = st.builds(lambda pair, top: Token(*pair, tuple(top)), PAIRS, st.lists(PAIRS, max_size=20))


def logprobs_of(tokens, first_offset=0):
    logprobs = Logprobs(bytes)
    for offset, token in enumerate(tokens, first_offset):
        logprobs.append(token, offset)
    return logprobs


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(TOKENS, max_size=8), st.integers(0, 40))
def test_logprobs_come_back_as_they_went_in(tokens, repeats):
    logprobs = logprobs_of(tokens)
    logprobs.extend(logprobs_of(tokens * repeats, len(tokens)))
    batches = list(logprobs.batches())
    assert [token for batch in batches for token in batch] == [
        (
            t.id,
            max(t.logprob, MIN_LOGPROB),
            at,
            [(i, max(p, MIN_LOGPROB)) for i, p in t.top],
            t.rank,
        )
        for at, t in enumerate(tokens * (1 + repeats))
    ]
    assert all(sum(1 + len(t.top) for t in batch[:-1]) < LOGPROB_BATCH for batch in batches)


def test_a_whole_answer_keeps_the_order_of_its_events():
    call, whole = ToolCall("1", "f", "{}"), OutputAccumulator()
    first, last = Served("a", quantization="fp8", route="why"), Served("b", seconds={"load": 1})
    whole.add(CompletionOutput(0, "m", [ReasoningDelta("é")], [1], served=first))
    whole.add(CompletionOutput(0, "m", [ReasoningDelta("b"), TextDelta("c")], [2]))
    ending = {"served": last, "finished": Finished("tool_calls", 5, 3)}
    whole.add(CompletionOutput(0, "m", [TextDelta("d"), call, TextDelta("e")], [3], **ending))
    answer = whole.result()
    assert answer.content == [ReasoningDelta("éb"), TextDelta("cd"), call, TextDelta("e")]
    assert (list(answer.token_ids), answer.finished) == ([1, 2, 3], ending["finished"])
    assert answer.served == Served("b", quantization="fp8", route="why", seconds={"load": 1})
