"""The defaults that `lorafleet verify` cannot read from the fleet, with PEFT standing in for it."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from lorafleet import Defaults
from lorafleet_cluster.commands import verify
from tests import models
from tests.quantized_bases import QLORA, make_bitsandbytes_base, make_mxfp4_base

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


class StandInFleet:
    """A client and its one model, whose operator has set a default repetition penalty."""

    def __init__(self, base, adapter, penalty):
        self._adapter, self._penalty = adapter, penalty
        self._tokenizer = AutoTokenizer.from_pretrained(base)
        model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        self._model = PeftModel.from_pretrained(model, adapter)

    def model(self, name):
        return self

    def bases(self):
        pool = SimpleNamespace(name="pool", dtype="float32", quantization="")
        return [SimpleNamespace(id="tiny", commit="", pools=[pool])]

    def get(self):
        version = SimpleNamespace(
            name="a", number=1, base="tiny", defaults=Defaults(), other_base=""
        )
        return SimpleNamespace(versions=[version])

    def pull(self, folder, format):
        return list(shutil.copytree(self._adapter, folder).iterdir())

    def chat(self, messages, **options):
        encoded = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        return self._generate(encoded["input_ids"], shown=[], **options)

    def complete(self, prompt, **options):
        ids = self._tokenizer(prompt).input_ids if isinstance(prompt, str) else prompt
        return self._generate(ids, shown=ids, **options)

    def _generate(self, prompt, shown, max_tokens, logit_bias=None, **options):
        output = self._model.generate(
            input_ids=torch.tensor([prompt]),
            max_new_tokens=max_tokens,
            repetition_penalty=float(options.get("repetition_penalty", self._penalty)),
            sequence_bias={(token,): 100.0 for token in logit_bias or {}} or None,
            eos_token_id=self._tokenizer.eos_token_id,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        ids = output.sequences[0, len(prompt) :].tolist()
        rows = [row[0].log_softmax(-1) for row in output.logits]
        chosen = [
            SimpleNamespace(token_id=i, logprob=float(row[i]))
            for i, row in zip(ids, rows, strict=True)
        ]
        decode = self._tokenizer.backend_tokenizer.decode
        return SimpleNamespace(
            model="a@1",
            served=SimpleNamespace(pool="pool"),
            prompt_token_ids=prompt,
            token_ids=ids,
            logprobs=[SimpleNamespace(top=[each]) for each in chosen],
            finish_reason="stop" if ids[-1] == self._tokenizer.eos_token_id else "length",
            reasoning_content="",
            text=decode(shown + ids)[len(decode(shown)) :],
        )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    def run(*arguments, penalty=1):
        fleet = StandInFleet(base, adapter, penalty)
        return verify.verify(fleet, "a", str(base), ["The sea is"], *arguments)

    base = models.make_base(tmp_path_factory.mktemp("models") / "tiny")
    adapter = models.make_adapter(base, tmp_path_factory.mktemp("adapter"), seed=1)
    return run


@pytest.mark.parametrize("penalty", [1, 0.5])
def test_an_operators_penalty_is_named_and_is_no_failure(run, penalty):
    result = run(penalty=penalty)
    assert result.is_exact, result
    assert ("repetition_penalty for tiny is not the 1 of" in str(result)) == (penalty != 1)


def test_it_does_not_excuse_a_fleet_that_ignores_the_adapters_own_penalty(run, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"repetition_penalty": 0.5}))
    assert "NOT match PEFT and transformers: other text" in str(run(tmp_path))


def test_a_system_prompt_that_the_push_dropped_can_be_dropped_here_too(run, tmp_path):
    (tmp_path / "args.json").write_text(json.dumps({"system": "Be a pirate."}))
    unexplained = run(tmp_path)
    assert not unexplained.is_exact
    assert "If it was pushed with --system ''" in str(unexplained)
    assert (result := run(tmp_path, "")).is_exact, result


@pytest.mark.parametrize(
    "make",
    [
        make_mxfp4_base,
        lambda folder: make_bitsandbytes_base(models.make_base(folder / "plain"), folder, **QLORA),
    ],
    ids=["MXFP4", "NF4"],
)
def test_a_quantized_base_is_compared_as_it_is_dequantized(tmp_path, make):
    base = make(tmp_path)
    adapter = models.make_adapter(base.dequantized, tmp_path / "a", 0, target_modules=["v_proj"])
    for served, is_exact in [(base.dequantized, True), (tmp_path / "plain", False)]:
        fleet = StandInFleet(served, adapter, penalty=1)
        verdict = verify.verify(fleet, "a@1", str(base.folder), ["The sea is"])
        assert verdict.is_exact == is_exact, verdict
