"""One tenant's clients, which keep calling over both protocols and never retry."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.fleet import wait_until

PROMPT, LENGTH = [5, 6, 7], 24
ORDER = {"max_tokens": LENGTH, "temperature": 0, "ignore_eos": True}


class SteadyLoad:
    def __init__(self, fleet, folder, base):
        with fleet.client() as operator:
            operator.tenant("steady").create()
            self._key = operator.tenant("steady").create_key().secret
        self._fleet, self._folder, self._base = fleet, folder, base
        with fleet.client(api_key=self._key) as client:
            client.model("steady").push(folder, base=base)
            self._answers = [client.model("steady").complete(PROMPT, **ORDER).text]

    @contextmanager
    def running(self):
        """Every call succeeds, and is billed once."""

        def repeat(call, pause_s):  # which leaves the cores to the replicas that are starting
            call()
            while not done.wait(pause_s):
                call()

        def ask(call):
            return lambda: self._answers.append(call())

        done = threading.Event()
        self._client = self._fleet.client(api_key=self._key, max_retries=0)
        self._http = self._fleet.http(self._key)
        calls = [self._grpc_whole, self._grpc_stream, self._http_whole, self._http_stream]
        with self._client, self._http, ThreadPoolExecutor(len(calls) + 1) as threads:
            callers = [threads.submit(repeat, ask(call), 0.3) for call in calls]
            callers.append(threads.submit(repeat, self._push, 2))
            try:
                yield
            finally:
                done.set()
            assert [caller.exception() for caller in callers] == [None] * len(callers)
            assert set(self._answers) == {self._answers[0]}
            wait_until(lambda: self._billed_tokens() == LENGTH * len(self._answers))

    def _billed_tokens(self):
        return sum(row.output_tokens for row in self._client.usage())

    def _push(self):
        self._client.model("pushed").push(self._folder, base=self._base)

    def _grpc_whole(self):
        return self._client.model("steady").complete(PROMPT, **ORDER).text

    def _grpc_stream(self):
        return "".join(
            part.text for part in self._client.model("steady").stream_complete(PROMPT, **ORDER)
        )

    def _http_whole(self):
        return self._post(stream=False).json()["choices"][0]["text"]

    def _http_stream(self):
        *events, last = self._post(stream=True).text.strip().split("\n\n")
        assert last == "data: [DONE]"
        parts = (json.loads(event.removeprefix("data: ")) for event in events)
        return "".join(choice["text"] for part in parts for choice in part["choices"])

    def _post(self, stream):
        body = {"model": "steady", "prompt": PROMPT, "stream": stream, **ORDER}
        return self._http.post("/v1/completions", json=body).raise_for_status()
