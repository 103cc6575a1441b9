from types import SimpleNamespace

import pytest
import torch

from lorafleet_cluster.commands.reference import LogprobSample, ReferenceModel
from tests.deployments.intake.readers.peft.training import resize, train
from tests.models import VOCAB_SIZE, greedy, make_base

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.mark.parametrize("size", [VOCAB_SIZE, VOCAB_SIZE + 20])
@pytest.mark.parametrize(
    "options", [{}, {"safe_serialization": False}], ids=["safetensors", "pickle"]
)
def test_it_resizes_the_vocabulary_as_the_trainer_did(tmp_path, size, options):
    base, folder = make_base(tmp_path / "base", vocab_size=VOCAB_SIZE + 16), tmp_path / "adapter"
    model = train(base, folder, resize(size), save=lambda m, f: m.save_pretrained(f, **options))
    expected = greedy(model, [5, size - 1], 1)
    sample = LogprobSample([5, size - 1], expected.token_ids, [dict.fromkeys(expected.token_ids)])
    found = ReferenceModel(base, folder, "").logprobs([sample])
    assert found == pytest.approx(expected.logprobs, abs=1e-5)


def test_it_follows_the_fleet_at_a_near_tie_and_only_there(tmp_path):
    base = make_base(tmp_path / "base")
    model, prompt = train(base, tmp_path / "adapter"), [5, 6, 7]
    scores, (best, second) = model(torch.tensor([prompt])).logits[0, -1].detach().topk(2)
    gap = float(scores[0] - scores[1])
    tipped = [int(second), *greedy(model, [*prompt, int(second)], 3).token_ids]
    found = SimpleNamespace(prompt_token_ids=prompt, token_ids=tipped)
    oracle = ReferenceModel(base, tmp_path / "adapter", "")
    assert oracle.generate(found, {}, None, 4, tie=1.01 * gap) == (tipped, 1)
    expected = [int(best), *greedy(model, [*prompt, int(best)], 3).token_ids]
    assert oracle.generate(found, {}, None, 4, tie=0.99 * gap) == (expected, 0)
