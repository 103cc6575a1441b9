import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.protocol import Grammar, ReasoningTags
from lorafleet_deployments.text.grammars import to_llguidance

BRACKETS = '# nested\nroot ::= "(" root ")" | my-word\nmy-word ::= [a-z]+'
# Each rule is twice the one before, so the last is 4,096 optional letters.
DOUBLING = "\n".join(f"r{n + 1} ::= r{n} r{n}" for n in range(12)) + '\nr0 ::= "a"?\nroot ::= r12'


def accepts(grammar, text):
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("kind", "text", "good", "bad"),
    [
        ("regex", r"^\d{2}/[a-c]+$", ["12/ab"], ["12/", "١٢/a"]),
        ("regex", "a/ | /b\n", ["a/ ", " /b\n"], ["a", "b"]),
        ("regex", r"a\\/ | /b", ["a\\/ "], ["a\\"]),
        ("choice", json.dumps(["a", 'a"\n', "🙂", ""]), ["a", 'a"\n', "🙂", ""], ['a"', "b"]),
        ("gbnf", 'root ::= ("a"+)? ("b"?){2} "c"', ["c", "aabbc"], ["bbbc"]),
        ("gbnf", 'root ::= "a  |" # it"s | x\n  | [#"]\n  | "c"', ["a  |", "#", "c"], ["a |", "x"]),
        ("gbnf", BRACKETS, ["ab", "((c))"], ["(a", "()"]),
        ("gbnf", 'root ::= word "s" .\nword ::= [a-z]+', ["cats!", "ss\n"], ["cat!"]),
        ("gbnf", r'root ::= "\u00e9a" [\u0041-\u0043] "\\u0041"', ["éaB\\u0041"], ["éaBA"]),
    ],
)
def test_a_grammar_allows_what_it_describes(kind, text, good, bad):
    grammar = to_llguidance(Grammar(kind, text))
    assert [each for each in good + bad if accepts(grammar, each)] == good


def test_a_grammar_applies_after_the_reasoning():
    grammar = to_llguidance(Grammar("gbnf", BRACKETS), ReasoningTags("<t>", "</t>", is_open=True))
    assert accepts(grammar, "Hm (</t>\n(a)")
    assert not accepts(grammar, "Hm</t>\n(a")


def test_a_large_rule_is_left_to_the_parser_whose_work_is_limited():
    names = [
        line.partition(":")[0] for line in to_llguidance(Grammar("gbnf", DOUBLING)).split("\n")
    ]
    assert sum(name.startswith("R") for name in names) == 9


@pytest.mark.parametrize(
    ("kind", "text", "problem"),
    [
        ("regex", "a?" * 501, "over 1,000 characters"),
        ("regex", "(a", "regex cannot be enforced"),
        ("regex", "a(?=b)", "regex cannot be enforced"),
        ("gbnf", 'start: %json {"type": "object"}', "not GBNF"),
        ("gbnf", r'root ::= "\ud800"', "not GBNF"),
        ("gbnf", 'root ::= "a\\', "not GBNF"),
        ("gbnf", 'other ::= "a"', "no rule 'root'"),
        ("gbnf", "root ::= " + "(" * 5000, "nests too deeply"),
        ("gbnf", 'root ::= "a"' + " " * 2**15, "over 32,768 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_enforced_is_refused(kind, text, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        to_llguidance(Grammar(kind, text))
