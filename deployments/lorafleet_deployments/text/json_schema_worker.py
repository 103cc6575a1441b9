"""The process in which `json_schema` compiles a new grammar, to find what is wrong with it.

llguidance's own limits cover neither its time nor its stack.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from lorafleet_deployments.runtime.subprocess import serve

STACK_BYTES = 2**20  # a fraction of what an engine's threads have, so what fits here fits there
# The rest are llguidance's defaults, which cap the work for each token.
PARSER_LIMITS = LLParserLimits(max_grammar_size=100_000, verbose_errors=False)


def handle(grammar: bytes) -> bytes:
    """Returns llguidance's error or warnings for the grammar, or nothing."""
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_compile, grammar.decode()).result().encode()


def _compile(grammar: str) -> str:
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=PARSER_LIMITS)
    matcher.compute_bitmask()
    return matcher.get_error() or "".join(matcher.get_grammar_warnings())


if __name__ == "__main__":
    serve(handle)
