"""What is recorded, and what is not. `test_models.py` holds the recorded families to PEFT."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lorafleet_deployments.engines.builtin.forward_context import ForwardContext
from lorafleet_deployments.engines.builtin.kernels.reference import ReferenceKernels
from lorafleet_deployments.engines.builtin.replay import build_replayer, trace_decoder
from lorafleet_deployments.protocol import SamplingParams
from tests.deployments.engines.builtin.tuning import tune
from tests.deployments.engines.harness import answer_all, make_request
from tests.models import random_prompt

pytestmark = pytest.mark.slow

CONSTANT = torch.linspace(1, 2, 8)


class Decoder(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.embed, self.compute = nn.Embedding(10, 8).requires_grad_(False), compute

    def forward(self, input_ids, position_ids, **_):
        return SimpleNamespace(last_hidden_state=self.compute(self.embed(input_ids), position_ids))


@pytest.fixture
def context():
    torch.manual_seed(0)
    return ForwardContext(ReferenceKernels())


@pytest.mark.parametrize(
    "compute",
    [
        lambda x, _: (x + 2) * CONSTANT + x,
        lambda x, _: torch.cat([-x[..., 5:], x[..., :5], x[..., :0]], -1) * x,
        lambda x, _: (x.unflatten(-1, (2, 4)) * x[..., None, 4:]).flatten(-2),
        lambda x, positions: [positions.float().cos(), x * x][1],
    ],
)
def test_one_recorded_row_stands_for_many(context, compute):
    decoder, ids = Decoder(compute), [3, 1, 4, 1, 5]
    replayer = build_replayer(decoder, context)
    expected = decoder(torch.tensor([ids]), torch.arange(5)[None]).last_hidden_state[0]
    with context.step([None] * 5, []):
        assert torch.equal(replayer.run(torch.tensor(ids), torch.arange(5)), expected)


@pytest.mark.parametrize(
    "compute",
    [
        pytest.param(lambda x, _: x.tanh() + x, id="an unknown function"),
        pytest.param(lambda x, _: torch.add(x, x, alpha=2), id="an unknown option"),
        pytest.param(lambda x, positions: x * positions[..., None], id="positions"),
        pytest.param(lambda x, _: x + torch.full([8], float(x.shape[1])), id="the number of rows"),
        pytest.param(lambda x, _: [x[..., :4].mul_(2), x + x][1], id="a change in place"),
        pytest.param(lambda x, _: x[..., ::2] + x[..., 1::2], id="values apart"),
        pytest.param(lambda x, _: x.cumsum(1), id="across rows"),
    ],
)
def test_what_would_be_replayed_wrongly_is_not_recorded(context, compute):
    assert trace_decoder(Decoder(compute), context) is None


@pytest.mark.parametrize(
    "compute",
    [
        lambda x, positions: x + x if positions[0, -1].item() > 2 else x * x,
        lambda x, _: x + x[:, :1],
        lambda x, _: x * x.shape[1],
    ],
)
def test_what_one_token_cannot_show_is_caught_by_the_check(context, compute):
    assert trace_decoder(Decoder(compute), context)
    assert build_replayer(Decoder(compute), context) is None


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
