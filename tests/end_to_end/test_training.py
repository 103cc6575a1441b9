"""Real TRL, unchanged, runs GRPO with the fleet's two replicas as its vLLM server."""

import json
import subprocess
import sys

import pytest

from lorafleet_cluster.environment import NO_HUB_KERNEL, NO_TELEMETRY
from tests import models
from tests.deployments.intake.readers.conftest import require_producers
from tests.end_to_end import grpo_notebook
from tests.end_to_end.grpo_notebook import STEPS, TEMPERATURE
from tests.end_to_end.proxying import logprob_error, running_proxy

pytestmark = pytest.mark.slow

EXACT, STALE = 1e-3, 1e-2


def test_trl_runs_grpo_through_the_proxy(fleet, client, new_tenant, base, tmp_path):
    require_producers()
    owner = new_tenant("trainer")
    env = (
        fleet.env | NO_TELEMETRY | NO_HUB_KERNEL | {"HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}
    )
    with (
        running_proxy(fleet, "grpo", key=owner.key) as proxy,
        running_proxy(fleet, "truncated", "--return-sampling-mask", key=owner.key) as masking,
    ):
        urls = proxy.url, masking.url
        command = [sys.executable, "-m", grpo_notebook.__name__, base, *urls, tmp_path]
        try:
            subprocess.run(command, env=env | {"LORAFLEET_API_KEY": fleet.key}, check=True)
        finally:
            for replica in fleet.replicas():
                client.cordon(replica.id, undo=True)
    seen = json.loads((tmp_path / "seen.json").read_text())
    policies = [models.load_peft(base, tmp_path / f"policy-{step}") for step in range(STEPS)]
    versions = owner.client.model("grpo").get().versions
    digests = {version.labels["loaded_as"]: version.digest for version in versions}

    def error(policy, choice):
        sample = choice["prompt_token_ids"], choice["token_ids"]
        return logprob_error(policy, *sample, choice["logprobs"]["token_logprobs"], TEMPERATURE)

    assert len(seen["replies"]) == len(seen["log"]) == STEPS
    for step, (reply, log) in enumerate(zip(seen["replies"], seen["log"], strict=True)):
        choices = reply["choices"]
        assert reply["model"] == f"trl-policy-v{step + 1}"
        assert {choice["served"]["digest"] for choice in choices} == {digests[reply["model"]]}
        assert log["sampling/sampling_logp_difference/max"] < EXACT  # by TRL's own measure
        assert max(error(policies[step], choice) for choice in choices) < EXACT
        if step:  # so any one sample from the step before would have been caught
            assert min(error(policies[step - 1], choice) for choice in choices) > STALE
    served_by = {c["served"]["replica"] for reply in seen["replies"] for c in reply["choices"]}
    assert served_by == {replica.id for replica in fleet.replicas()}
    assert len(served_by) == 2

    gaps = [log["sampling/sampling_logp_difference/max"] for log in seen["truncated_log"]]
    assert len(gaps) == 2
    assert max(gaps) < EXACT

    for sample in seen["samples"]:
        for answer, top in zip(sample["completion_ids"], sample["logprobs"], strict=True):
            logprobs, (prompt,) = [each for (each,) in top], sample["prompt_ids"]
            assert logprob_error(policies[1], prompt, answer, logprobs, TEMPERATURE) < EXACT
    assert seen["server"] == ["torch.float32", 32768]
    assert "give the trainer a peft_config" in seen["full_sync"]
