"""Runs `lorafleet proxy` as a user would, and scores samples with PEFT."""

import re
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import torch

from tests.fleet import wait_until


class Proxy(httpx.Client):
    """A client with no key."""

    def __init__(self, url, log):
        super().__init__(base_url=url, timeout=120, trust_env=False)
        self.url, self.log = url, log

    def load(self, name, path, route="/v1/load_lora_adapter", **more):
        return self.post(route, json={"lora_name": name, "lora_path": str(path), **more})

    def complete(self, model, **options):
        return self.post("/v1/completions", json={"model": model, "prompt": [5, 6, 7], **options})

    def digest_of(self, model):
        return self.complete(model, max_tokens=1).raise_for_status().json()["served"]["digest"]


@contextmanager
def running_proxy(fleet, name, *flags, key=None):
    command = [fleet.cli_program, "proxy", name, "--url", fleet.url, "--port", 0, *flags]
    env = fleet.env | ({"LORAFLEET_API_KEY": key} if key else {})
    with tempfile.NamedTemporaryFile() as file:
        log, process = Path(file.name), subprocess.Popen(map(str, command), env=env, stderr=file)
        try:
            wait_until(lambda: "Listening" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            with Proxy(re.search(r"http://[\d.]+:\d+", log.read_text())[0], log) as proxy:
                proxy.process = process
                yield proxy
            process.send_signal(signal.SIGINT)
            assert process.wait(60) in (0, -signal.SIGKILL)
            assert "Traceback" not in log.read_text()
        finally:
            process.kill()
            process.wait()
            print(log.read_text())  # pytest shows it if the test failed


@torch.inference_mode()
def logprob_error(model, prompt, answer, logprobs, temperature=1.0):
    """How far a sample's log-probabilities are from this model's, at the worst token."""
    logits = model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
    expected = (logits / temperature).log_softmax(-1)[range(len(answer)), answer]
    return (expected - torch.tensor(logprobs)).abs().max().item()
