import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorafleet_cluster.gateway.inference.reasoning import ReasoningParser
from lorafleet_deployments.protocol import ReasoningTags
from tests.cluster.gateway.inference.test_postprocess import byte_level, ids, stream
from tests.cluster.gateway.inference.test_tools import hermes

PIECES = st.sampled_from(["<think>", "</think>", "</th", "<", "a", " ", "\n"])


@settings(derandomize=True, deadline=None)
@given(text=st.lists(PIECES).map("".join), is_open=st.booleans(), size=st.integers(1, 9))
def test_text_is_split_alike_however_it_is_cut(text, is_open, size):
    opening = "" if is_open else r"\s*<think>"
    whole = re.fullmatch(opening + r"(.*?)(?:</think>\s*(.*))?", text, re.S)
    splitter = ReasoningParser(ReasoningTags("<think>", "</think>", is_open))
    parts = [splitter.add(text[at : at + size]) for at in range(0, len(text), size)]
    thought, answer = map("".join, zip(*parts, splitter.add("", is_last=True), strict=True))
    assert (thought, answer) == ((whole[1].strip(), whole[2] or "") if whole else ("", text))


@pytest.mark.parametrize("are_special", [False, True])
def test_only_what_follows_the_reasoning_is_content_or_a_call(are_special):
    codec, call = byte_level(), '<tool_call>{"name": "f"}</tool_call>'
    add = codec.tokenizer.add_special_tokens if are_special else codec.tokenizer.add_tokens
    add(["<think>", "</think>"])
    token_ids = ids(codec, f"<think>\n{call}?\n</think>\n\nYes.{call}")
    reasoning = ReasoningTags("<think>", "</think>")
    parts = stream(codec, [1], token_ids, reader=hermes({"f"}), reasoning=reasoning)
    assert "".join(part.reasoning for part in parts) == f"{call}?"
    assert "".join(part.text for part in parts) == "Yes."
    assert sum(len(part.tool_calls) for part in parts) == 1
