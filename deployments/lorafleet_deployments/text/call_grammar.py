"""Writes llguidance's rules for free text in which every tool call keeps to its schema."""

import json
import re
from collections.abc import Sequence

from lorafleet_deployments.protocol import CallSyntax, ReasoningTags

ANY = "/(?s:.*)/"
WILDCARDS = {
    " ": r"/[ \n]{0,2}/",  # so that a model cannot pad for ever
    "*": r"/([ <\[][^{]{0,60})?/",  # which cannot lengthen a tool's name, or hide arguments
}
# Whatever the gateway could read as the start of a call that has no tag.
BARE_CALL = r'/\s*\[?\s*\{\s*"(name|type|parameters)"/'


def call_rules(calls: CallSyntax, arguments: Sequence[str], reasoning: ReasoningTags | None) -> str:
    """`arguments` has the rule for each tool's."""
    rules = {"call": " | ".join(f"HEAD_{n} arguments_{n}" for n in range(len(arguments)))}
    for n, (head, rule) in enumerate(zip(calls.heads, arguments, strict=True)):
        rules |= {f"HEAD_{n}": _terminal(head), f"arguments_{n}": rule}
    phrases = {
        "BEFORE": calls.before,
        "TAIL": calls.tail,
        "BETWEEN": calls.between,
        "CLOSING": calls.closing,
    }
    rules |= {name: _terminal(phrase) for name, phrase in phrases.items() if phrase}
    before, tail, between, closing = (name if name in rules else "" for name in phrases)
    more = "" if calls.between is None else f"({between} call {tail})*"
    rules["calls"] = f"{before} call {tail} {more} {closing}"

    # The lexer is greedy, so free text must exclude whatever else may begin in its place.
    excluded = "" if calls.opening else f" & ~({BARE_CALL} {ANY})"
    rules["start"] = "answer"
    if reasoning:
        opening = "" if reasoning.is_open else rf"/\s*/ {json.dumps(reasoning.opening)}"
        rules["thought[lazy]"] = f"{opening} {ANY} {json.dumps(reasoning.closing)}"
        rules["start"] = "thought answer" if reasoning.is_open else "thought? answer"
        excluded += f" & ~({opening} {ANY})" if opening else ""
    rules["TEXT"] = f"/(?s:.+)/{excluded}"
    if calls.opening:
        rules["LEAD"] = f"({ANY} {json.dumps(calls.opening)}){excluded}"
        rules |= {"lead[lazy]": "LEAD", "answer": "(lead calls)* TEXT?"}
    else:
        rules["answer"] = "calls | TEXT?"
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _terminal(phrase: str) -> str:
    parts = filter(None, re.split("([ *])", phrase))
    return " ".join(WILDCARDS.get(part) or json.dumps(part) for part in parts)
