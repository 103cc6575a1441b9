"""The checks as a whole folder meets them."""

import json
import shutil

import pytest

from lorafleet_deployments.intake.upload import UploadedFiles

pytestmark = pytest.mark.slow


def test_a_refusal_gives_every_difference_and_the_step_that_serves_it(reader, saved):
    plain = reader.read(saved.folder)
    saved.set(base_model_name_or_path="unsloth/Tiny-unsloth-bnb-4bit")
    saved.set("config.json", rms_norm_eps=0.5)
    accepted = reader.read(saved.folder, accept=["other-base"])
    assert accepted.other_base == (
        "the quantized model 'unsloth/Tiny-unsloth-bnb-4bit', and a config.json with "
        "rms_norm_eps 0.5, not 1e-06"
    )
    assert accepted.adapter.header == plain.adapter.header
    refusal = reader.refusal(saved.folder)
    assert accepted.other_base in refusal
    assert "`--accept other-base`" in refusal


def test_accepting_marks_nothing_that_is_the_same(reader, saved):
    shutil.copy(reader.base_folder / "config.json", saved.folder)
    reading = reader.read(saved.folder, accept=["other-base"])
    assert (reading.other_base, reading.warnings) == ("", ())


def test_a_checkpoint_has_the_config_of_its_run(reader, saved, tmp_path):
    shutil.copytree(saved.folder, tmp_path / "run" / "checkpoint-5")
    config = json.loads((reader.base_folder / "config.json").read_text())
    (tmp_path / "run" / "config.json").write_text(json.dumps(config | {"hidden_act": "relu"}))
    assert "hidden_act 'relu'" in reader.refusal(tmp_path / "run")


def test_a_scripts_own_config_is_neither_judged_nor_stored(reader, saved, tmp_path):
    shutil.copytree(saved.folder, tmp_path / "run" / "checkpoint-5")
    (tmp_path / "run" / "config.json").write_text('{"model_type": "Auto", "api_key": "secret"}')
    assert "config.json" not in reader.read(tmp_path / "run").files


def test_pefts_revision_is_read(reader, saved):
    saved.set(base_model_name_or_path="acme/tiny", revision="v1")
    [warning] = reader.read(saved.folder).warnings
    assert "the revision 'v1'" in warning


def test_accepting_is_not_offered_where_the_tensors_do_not_fit(reader, saved):
    saved.set(base_model_name_or_path="acme/large")
    saved.change_tensors(lambda all_: {k.replace(".1.", ".9."): t for k, t in all_.items()})
    assert "--accept" not in reader.refusal(saved.folder)


def test_each_settings_file_is_read_once(reader, saved, monkeypatch):
    def noting(upload, file):
        read.append(file.name)
        return read_text(upload, file)

    read, read_text = [], UploadedFiles.read_text
    monkeypatch.setattr(UploadedFiles, "read_text", noting)
    saved.set("args.json", swift_version="3", template="qwen", system="Be brief.")
    saved.set("generation_config.json", temperature=0.5)
    text = reader.read(saved.folder).adapter.header.text
    assert (text.system_prompt, text.sampling.temperature) == ("Be brief.", 0.5)
    assert (read.count("args.json"), read.count("generation_config.json")) == (1, 1)
