import pytest

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.engines.vllm.translation import check_sampling
from lorafleet_deployments.protocol import Grammar, SamplingParams


def check(device, **sampling):
    check_sampling(SamplingParams(**sampling), device, lora_on=())


@pytest.mark.parametrize(
    ("sampling", "named"),
    [
        ({"logit_bias": ((3, 1),)}, "logit_bias"),
        ({"min_p": 0.1}, "min_p"),
        ({"min_tokens": 2}, "min_tokens"),
        ({"grammar": Grammar("regex", "a")}, "structured_outputs"),
        ({"presence_penalty": 1}, "presence_penalty"),
        ({"frequency_penalty": -1}, "frequency_penalty"),
        ({"repetition_penalty": 1.1}, "repetition_penalty"),
        ({"json_schema": "{}"}, "a JSON schema"),
        ({"prompt_logprobs": 0}, "a prompt's log-probabilities"),
    ],
)
def test_gaudi_alone_refuses_what_its_plugin_gets_wrong(sampling, named):
    check("cuda", **sampling)
    check("hpu", temperature=1, top_k=5, top_p=0.5, logprobs=3)
    with pytest.raises(InvalidRequestError, match=f"does not support {named}"):
        check("hpu", **sampling)
