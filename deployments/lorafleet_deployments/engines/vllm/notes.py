"""What our code in vLLM's core needs to know of a request. vLLM carries it as `extra_args`."""

from typing import Any

from lorafleet_deployments.engines.contract import Request
from lorafleet_deployments.sharing.shares import Share


def write(request: Request) -> dict[str, Any]:
    return {"tenant": request.tenant, "weight": request.weight, "output": as_output(request)}


def as_output(request: Request) -> list[int]:
    """What was generated, if vLLM must take it for its own. Otherwise it extends the prompt."""
    sampling = request.sampling
    return [*request.generated] if sampling.presence_penalty or sampling.frequency_penalty else []


def read_share(vllm_request: Any) -> Share:
    notes = vllm_request.sampling_params.extra_args
    return Share(notes["tenant"], notes["weight"])


def take_output(vllm_request: Any) -> list[int]:
    output: list[int] = vllm_request.sampling_params.extra_args.pop("output")
    return output
