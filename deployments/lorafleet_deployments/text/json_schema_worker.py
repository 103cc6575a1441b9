"""Compiles a grammar from standard input, and prints what is wrong with it, if anything.

It has a process to itself, since llguidance's limits cover neither its time nor its stack.
"""

import resource
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

CPU_S = 1
MEMORY_BYTES = 2**30
STACK_BYTES = 2**20  # a fraction of what an engine's threads have, so what fits here fits there
# With llguidance's defaults, which cap the work for each token.
PARSER_LIMITS = LLParserLimits(max_grammar_size=100_000, verbose_errors=False)


def _find_problem(grammar: str) -> str:
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=PARSER_LIMITS)
    matcher.compute_bitmask()
    return matcher.get_error() or "".join(matcher.get_grammar_warnings())


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])  # a parent's choice is inherited
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, CPU_S)  # the signal ends the process
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        problem = thread.submit(_find_problem, sys.stdin.read()).result()
    sys.stdout.buffer.write(problem.encode())


if __name__ == "__main__":
    main()
