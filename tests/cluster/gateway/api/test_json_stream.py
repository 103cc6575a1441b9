import json

from hypothesis import given, settings
from hypothesis import strategies as st

from lorafleet_cluster.gateway.api.json_stream import encode_batch, json_pieces

VALUES = st.recursive(
    st.none() | st.integers() | st.text('"\\,[]é', max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("ab"), inner),
)


def batched(value, size):
    if isinstance(value, dict):
        return {key: batched(item, size) for key, item in value.items()}
    if isinstance(value, list):
        items = [batched(item, size) for item in value]
        return iter([[], *(items[at : at + size] for at in range(0, len(items), size)), []])
    return value


@settings(derandomize=True, deadline=None, max_examples=50)
@given(value=VALUES, size=st.integers(1, 3), ensure_ascii=st.booleans())
def test_the_pieces_join_into_the_json(value, size, ensure_ascii):
    whole = json.dumps(value, ensure_ascii=ensure_ascii, separators=(",", ":"))
    assert "".join(json_pieces(batched(value, size), ensure_ascii)) == whole


@settings(derandomize=True, deadline=None, max_examples=50)
@given(batches=st.lists(st.lists(VALUES, max_size=2), max_size=3))
def test_batches_may_be_encode_batch_beforehand(batches):
    pieces = json_pieces([map(encode_batch, batches), iter(batches)], ensure_ascii=False)
    assert json.loads("".join(pieces)) == [[item for batch in batches for item in batch]] * 2
