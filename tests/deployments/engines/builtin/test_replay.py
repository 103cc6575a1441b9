"""What a trace of one token stands for, and what cannot be traced."""

import pytest
import torch

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin.kernels.reference import ReferenceKernels
from lorafleet_deployments.engines.builtin.lora_batch import LoraBatch
from lorafleet_deployments.engines.builtin.replay import Replayer
from lorafleet_deployments.engines.builtin.tracing import Call, Tracer
from lorafleet_deployments.protocol import SamplingParams
from tests.deployments.engines.builtin.tuning import tune
from tests.deployments.engines.harness import answer_all, make_request
from tests.models import random_prompt

pytestmark = pytest.mark.slow

CONSTANT = torch.linspace(1, 2, 8)
TABLE = torch.randn(10, 8, generator=torch.Generator().manual_seed(0))
IDS, POSITIONS = torch.tensor([3, 1, 4, 1, 5]), torch.arange(5)


def replay(compute):
    """Return the replay's result for several tokens, and how often it returns to Python."""
    kernels = ReferenceKernels()
    tracer = Tracer(kernels)
    x = tracer.new(1, 1, 8)
    tracer.record(Call(lambda _, ids, y: y.copy_(TABLE[ids]), [tracer.ids[0], x[0]]))
    with torch.no_grad(), tracer:
        hidden = compute(x, tracer.positions)
    replayer = Replayer(tracer.finish(hidden), kernels)
    return replayer.run(IDS, POSITIONS, LoraBatch(kernels, [None] * 5), []), len(replayer.calls) - 1


def one_at_a_time(compute):
    pairs = zip(TABLE[IDS], POSITIONS, strict=True)
    return torch.stack([compute(x.view(1, 1, 8), at.view(1, 1)).flatten() for x, at in pairs])


@pytest.mark.parametrize(
    "compute",
    [
        lambda x, _: (x + 2) * CONSTANT.exp() - x,
        lambda x, _: torch.cat([-x[..., 5:], x[..., :5], x[..., :0]], -1) * x,
        lambda x, _: (x.unflatten(-1, (2, 4)) * x[..., None, 4:]).flatten(-2),
        lambda x, _: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2),
        lambda x, _: x.clamp(-0.5, 0.3) + x.clamp(max=0.1) * x[..., :1].sigmoid(),
        lambda x, _: x.relu().square() + torch.nn.functional.softplus(x),
        lambda x, _: [x[..., :4].mul_(2), x + x][1],
    ],
)
def test_common_operations_are_the_kernels_own(compute):
    found, num_calls = replay(compute)
    torch.testing.assert_close(found, one_at_a_time(compute))
    assert num_calls == 0


@pytest.mark.parametrize(
    "compute",
    [
        pytest.param(lambda x, _: x.tanh() + x, id="an unknown function"),
        pytest.param(lambda x, _: torch.add(x, x, alpha=2), id="an unknown option"),
        pytest.param(lambda x, at: x * (at / 2).floor()[..., None], id="positions"),
        pytest.param(lambda x, _: CONSTANT[x.softmax(-1).topk(3).indices], id="a choice"),
        pytest.param(
            lambda x, _: torch.zeros_like(x).scatter_(2, x.argmax(2, True), 1), id="in place"
        ),
        pytest.param(lambda x, _: x.cumsum(1) + x.sum((0, 1)), id="what would mix rows"),
    ],
)
def test_any_other_is_applied_to_each_row_alone(compute):
    found, num_calls = replay(compute)
    torch.testing.assert_close(found, one_at_a_time(compute))
    assert num_calls == 1


@pytest.mark.parametrize(
    ("compute", "named"),
    [
        (lambda x, at: x + x if at[0, -1].item() > 2 else x * x, "branches"),
        (lambda x, _: x * torch.arange(x.shape[1])[:, None], "numbers its tokens"),
        (lambda x, _: torch.zeros(1, 1, 8).add_(x), "a tensor of its own"),
        (lambda x, _: x[..., :1] * torch.ones(2**21), "copies its weights"),
    ],
)
def test_what_one_token_cannot_stand_for_is_refused(compute, named):
    with pytest.raises(ConfigurationError, match=named):
        replay(compute)


async def test_neighbours_that_replace_modules_change_no_bit_of_an_answer(start, base, tmp_path):
    engine = start(base)
    replaced = [f"model.layers.0.{name}.weight" for name in ("input_layernorm", "mlp.up_proj")]
    await tune(base, retrained=replaced).load(engine, "replacing", tmp_path)
    await tune(base, seed=1).load(engine, "plain", tmp_path)
    own, *others = (
        make_request(digest, random_prompt(0, 20), 40, SamplingParams(logprobs=5))
        for digest in ("replacing", None, "plain")
    )
    alone = [(await answer_all(engine, [request]))[0] for request in (own, *others)]
    assert await answer_all(engine, [own, *others]) == alone
