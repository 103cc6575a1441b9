import threading
from types import SimpleNamespace

from lorafleet_deployments.engines.vllm.structured_output import FairGrammarExecutor


def request_of(tenant, is_aborted=False):
    params = SimpleNamespace(extra_args={"tenant": tenant, "weight": 1})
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
