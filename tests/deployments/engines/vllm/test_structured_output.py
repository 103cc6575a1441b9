"""JSON schemas in vLLM's processes, without vLLM."""

import threading
from types import SimpleNamespace

from lorafleet_deployments.engines.grammar import GrammarCompiler
from lorafleet_deployments.engines.vllm.structured_output import (
    FairGrammarExecutor,
    GrammarBackend,
    wrap_grammar,
)
from lorafleet_deployments.text.json_schema import schema_to_grammar
from tests.deployments.engines.harness import make_request
from tests.deployments.engines.logits_oracle import END, TOKENIZER
from tests.models import VOCAB_SIZE


def test_looking_at_drafts_leaves_a_grammar_where_it_was(base):
    request = make_request(None, [5], 9, stop_token_ids=frozenset({END}))
    wrapped = wrap_grammar(schema_to_grammar('{"const": [1, 2]}', None), request)
    backend = GrammarBackend(GrammarCompiler(base, VOCAB_SIZE), VOCAB_SIZE)
    grammar, value = backend.compile_grammar(None, wrapped), TOKENIZER.encode("[1,2]")

    assert grammar.validate_tokens([*value, END]) == [*value, END]
    assert grammar.validate_tokens(TOKENIZER.encode("[1,3]")) == value[:3]
    assert not grammar.accept_tokens("request", [END])
    assert grammar.accept_tokens("request", [*value, END])


def request_of(tenant, is_aborted=False):
    params = SimpleNamespace(extra_args={"tenant": tenant, "weight": 1, "is_background": False})
    return SimpleNamespace(sampling_params=params, is_finished=lambda: is_aborted)


def test_one_tenants_grammars_leave_a_thread_for_anothers():
    threads, done = FairGrammarExecutor(), threading.Event()
    try:
        flood = [threads.submit(lambda _: done.wait(), request_of("flood")) for _ in range(8)]
        aborted = threads.submit(lambda _: "compiled", request_of("flood", is_aborted=True))
        assert threads.submit(lambda _, x: x, request_of("quiet"), "compiled").result(30)
    finally:
        done.set()
    assert all(future.result(30) for future in flood)
    assert aborted.result(30) is None
    threads.shutdown()
