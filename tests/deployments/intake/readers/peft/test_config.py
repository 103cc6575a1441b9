"""adapter_config.json, as PEFT, other trainers and editors save it."""

import json
from dataclasses import fields
from pathlib import PurePosixPath

import pytest

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.readers.peft_config import (
    KEYS_WITHOUT_EFFECT,
    REFUSED_TASKS,
    REFUSED_VARIANTS,
    PeftConfig,
    read_config,
)
from lorafleet_deployments.intake.upload import UploadedFiles


def read(root, folder="", **settings):
    (root / folder).mkdir(exist_ok=True)
    (root / folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | settings))
    return read_config(UploadedFiles(root), PurePosixPath(folder))


@pytest.mark.slow
def test_each_of_pefts_settings_is_honoured_harmless_or_refused():
    from peft import LoraConfig

    known = {*PeftConfig.model_fields, *KEYS_WITHOUT_EFFECT, *REFUSED_VARIANTS}
    assert {field.name for field in fields(LoraConfig)} - known == set()


@pytest.mark.slow
def test_each_of_pefts_tasks_generates_or_is_refused():
    from peft import TaskType

    assert {task.value for task in TaskType} == {"CAUSAL_LM", "SEQ_2_SEQ_LM", *REFUSED_TASKS}


def test_a_method_typed_in_lower_case(tmp_path):
    assert read(tmp_path, peft_type="lora", r=4).r == 4


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": None}, "has no peft_type"),
        ({"lora_alpha": True}, "lora_alpha holds True"),
        ({"\ud800": 1}, "a key holds"),
        ({"lora_alpha": 0}, "lora_alpha holds 0. That switches the adapter off"),
        ({"alpha_pattern": {"q_proj": 4, "v_proj": 0.0}}, "alpha_pattern holds 0.0"),
        ({"task_type": "FEATURE_EXTRACTION"}, "task_type is FEATURE_EXTRACTION"),
        ({"task_type": "SEQ_CLS"}, "task_type is SEQ_CLS"),
        ({"task_type": "TOKEN_CLS"}, "task_type is TOKEN_CLS"),
        ({"task_type": "QUESTION_ANS"}, "task_type is QUESTION_ANS"),
        ({"use_mora": True}, "MoRA"),
        (
            {"init_lora_weights": "pissa", "auto_mapping": {"unsloth_fixed": True}},
            "randomised SVD .*path_initial_model_for_weight_conversion",
        ),
    ],
    ids=ascii,
)
def test_refusals(tmp_path, settings, cause):
    with pytest.raises(AdapterRefusedError, match=cause):
        read(tmp_path, **settings)


@pytest.mark.parametrize("init", [True, "olora"])
def test_unsloths_other_initialisations_are_pefts_own(tmp_path, init):
    config = read(tmp_path, init_lora_weights=init, auto_mapping={"unsloth_fixed": True})
    assert config.init_lora_weights == init


def test_an_unconverted_pissa_folder_is_known_by_its_name(tmp_path):
    with pytest.raises(AdapterRefusedError, match="pissa_converted"):
        read(tmp_path, "pissa_init")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_config_reads_the_same_in_any_encoding(tmp_path, encoding):
    text = '{\r\n"peft_type": "LORA",\r\n"r": 4,\r\n"base_model_name_or_path": "modèle"\r\n}\r\n'
    (tmp_path / "adapter_config.json").write_bytes(text.encode(encoding))
    config = read_config(UploadedFiles(tmp_path), PurePosixPath())
    assert (config.r, config.base_model_name_or_path) == (4, "modèle")


def test_a_config_in_a_code_page_is_refused(tmp_path):
    text = '{"peft_type": "LORA", "r": 4, "base_model_name_or_path": "modèle"}'
    (tmp_path / "adapter_config.json").write_bytes(text.encode("cp1252"))
    with pytest.raises(AdapterRefusedError, match="Save it as UTF-8"):
        read_config(UploadedFiles(tmp_path), PurePosixPath())
