"""From PEFT's files through intake to the built-in engine, against the model that was trained."""

import shutil

import pytest
import torch

from lorafleet_deployments.protocol import SamplingParams
from tests.deployments.engines.harness import (
    TOLERANCE,
    answer_all,
    engine_settings,
    load,
    make_request,
    teacher_forced,
)
from tests.deployments.intake.readers.peft.cases import GEMMA, GPT2, LLAMA, PROMPT, across
from tests.deployments.intake.readers.peft.expert_cases import MIXTRAL, QWEN3_MOE
from tests.deployments.intake.readers.peft.tinker_cases import TINKER_EXPERTS, TINKER_TIED
from tests.models import VOCAB_SIZE, load_base

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

CASES = {
    "llama": LLAMA,
    "gemma": GEMMA | TINKER_TIED,
    "gpt2": GPT2,
    "phi3": across("phi3, split", ["q_proj", "v_proj", "up_proj"], "k_proj"),
    "phi3, split": across("phi3", ["qkv_proj", "gate_up_proj"], "qkv_proj"),
    "mixtral": MIXTRAL,
    "qwen3_moe": QWEN3_MOE | TINKER_EXPERTS,
}


def largest_error(tokens, model, request):
    """Over all the tokens that the model has."""
    expected = teacher_forced(model, tokens, request)
    found = torch.tensor([[logprob for _, logprob in sorted(token.top)] for token in tokens])
    size = min(found.shape[1], expected.shape[1])
    return float((found[:, :size] - expected[:, :size]).abs().max())


@pytest.mark.parametrize("family", CASES)
async def test_one_mixed_batch_is_exact_and_not_if_a_feature_is_ignored(family, readers, tmp_path):
    from lorafleet_deployments.engines.builtin.engine import BuiltinEngine  # compiles the kernels

    reader, cases = readers(family), CASES[family]
    models, features, files = {None: load_base(reader.base_folder)}, {}, {}
    for name, case in cases.items():
        folder = tmp_path / name / "adapter"
        models[name] = case.make(readers(case.trained_on or family).base_folder, folder)
        files[name] = tmp_path / name / "canonical"
        features[name] = reader.read(folder, files[name]).adapter.features(reader.base)
        case.ignore(altered := shutil.copytree(folder, folder.with_name("altered")))
        files[f"{name}, ignored"] = tmp_path / name / "ignored"
        reader.read(altered, files[f"{name}, ignored"])
    assert features == {name: case.features for name, case in cases.items()}

    engine = BuiltinEngine(engine_settings(reader.base_folder, slots=len(files), threads=1))
    try:
        for digest, file in files.items():
            await load(engine, digest, file)
        every_token = SamplingParams(logprobs=2 * VOCAB_SIZE)
        endings = {name: case.ending for name, case in cases.items()}
        requests = [
            make_request(digest, PROMPT + endings.get(digest, []), 5, every_token)
            for digest in [None, *files]
        ]
        answers = await answer_all(engine, requests)
        assert engine.counters()["max_adapters_in_batch"] == len(files)
    finally:
        await engine.close()

    errors = {}
    for request, tokens in zip(requests, answers, strict=True):
        model = models[request.digest and request.digest.removesuffix(", ignored")]
        errors[request.digest] = largest_error(tokens, model, request)
    assert {name for name, error in errors.items() if error < TOLERANCE} == set(models), errors
