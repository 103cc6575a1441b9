"""Turns a regex, a list of choices or a grammar in GBNF into an llguidance grammar.

Each is held to the limits of a JSON schema, and tried in the same kind of worker process. Lark's
syntax is never taken from a tenant, since its directives would get round those limits.
"""

import json
import math
import re
from functools import lru_cache

from llguidance import gbnf_to_lark as gbnf
from llguidance import regex_to_lark

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.protocol import Grammar, ReasoningTags, SamplingParams
from lorafleet_deployments.text import json_schema
from lorafleet_store.names import quoted

NAMES = {"regex": "regex", "choice": "list of choices", "gbnf": "grammar"}
MAX_LENGTHS = {  # in characters
    "regex": json_schema.MAX_PATTERN_LENGTH,
    "choice": json_schema.MAX_BYTES,
    "gbnf": 32 * 2**10,  # it is parsed in Python
}
MAX_LEXEME_SIZE = json_schema.MAX_PATTERN_LENGTH  # as `_Rules._size` counts it
ASCII_CLASSES = "dws"  # \d, \w and \s, as in vLLM
ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)", re.S)
# A literal, a class of characters, or space and comments with any bar that follows them.
TOKEN = re.compile(r'"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^\]\\])*+\]?|(?:\s|#[^\n]*)++(?P<bar>\|)?')


def grammar_for(sampling: SamplingParams) -> str:
    """Returns the grammar of a constrained request, which is safe to compile in this process."""
    if sampling.grammar:
        return to_llguidance(sampling.grammar, sampling.reasoning)
    assert sampling.json_schema is not None
    return json_schema.schema_to_grammar(sampling.json_schema, sampling.reasoning, sampling.calls)


def to_llguidance(grammar: Grammar, reasoning: ReasoningTags | None = None) -> str:
    """Rejects a grammar that cannot be enforced. Blocks while a worker process tries a new one."""
    name, most = NAMES[grammar.kind], MAX_LENGTHS[grammar.kind]
    if len(grammar.text) > most:
        raise InvalidRequestError(f"The {name} has over {most:,} characters. Shorten it.")
    match grammar.kind:
        case "regex":
            value = f"/{regex_to_lark(grammar.text, ASCII_CLASSES)}/" if grammar.text else '""'
        case "choice":
            choices = (json.dumps(each, ensure_ascii=False) for each in json.loads(grammar.text))
            value = f"CHOICE\nCHOICE: {' | '.join(choices)}"
        case "gbnf":
            value = _from_gbnf(grammar.text)
    return json_schema.checked_grammar(value, reasoning, name)


@lru_cache(maxsize=256)
def _from_gbnf(text: str) -> str:
    # llguidance's parser would end a rule before a line that begins with a bar.
    text = TOKEN.sub(lambda token: " |" if token["bar"] else token[0], text)
    try:
        return _Rules(gbnf.GrammarParser().parse(ESCAPE.sub(_unescape, text))).to_lark()
    except RecursionError:
        raise InvalidRequestError("The grammar nests too deeply. Flatten it.") from None
    except (gbnf.GbnfToLarkError, ValueError, IndexError, OverflowError) as error:
        raise InvalidRequestError(
            f'The grammar is not GBNF, such as root ::= "yes" | "no". Mend this: {error!s:.300}'
        ) from None


def _unescape(escape: re.Match[str]) -> str:
    """Spells out a code point, whose leading zeros llguidance's parser would drop."""
    if not (digits := escape[1] or escape[2]):
        return escape[0]
    code = int(digits, 16)
    return f"\\x{code:02x}" if code < 0x80 else chr(code).encode().decode()  # refuses a surrogate


class _Rules:
    """A grammar's rules. Those that are regular and small become lexemes, which are quicker.

    llguidance would make a lexeme of any size, and its limits do not cover the cost of a large one.
    """

    def __init__(self, rules: dict[str, gbnf.RuleNode]) -> None:
        self._rules = rules
        self._sizes: dict[str, float] = {}  # of those that root leads to

    def to_lark(self) -> str:
        """Returns the name of the root, and then a line for each rule."""
        self._size(root := gbnf.RuleRefNode("root"))
        rules = {name: self._rules[name] for name in self._sizes}
        for number, (name, rule) in enumerate(rules.items()):
            rule.name = f"R{number}" if self._sizes[name] <= MAX_LEXEME_SIZE else f"r{number}"
        lines = (f"{rule.name}: {rule.alternatives.top_str()}" for rule in rules.values())
        return "\n".join([str(root), *lines])

    def _size(self, node: gbnf.ASTNode) -> float:
        """Links a node to the rules that it names. Returns its size with those written out."""
        if isinstance(node, gbnf.RuleRefNode):
            if not (rule := self._rules.get(node.name)):
                raise InvalidRequestError(f"The grammar has no rule {quoted(node.name)}. Add it.")
            node.target = rule
            if node.name not in self._sizes:
                self._sizes[node.name] = math.inf  # which a rule that leads to itself then finds
                rule.alternatives = rule.alternatives.simplify()
                self._sizes[node.name] = self._size(rule.alternatives)
            return self._sizes[node.name]
        if isinstance(node, gbnf.RegexNode) and node.rx == ".":
            node.rx = "(?s:.)"  # in GBNF it matches a newline too
        if isinstance(node, gbnf.RepetitionNode) and isinstance(node.node, gbnf.RepetitionNode):
            node.node = gbnf.SequenceNode([node.node])  # which is printed in brackets
        return 1 + sum(map(self._size, node.children()))
