"""The table of families. The readers' tests compare its entries with other programs."""

import re
from pathlib import Path

import pytest

from lorafleet_deployments.intake.fold.module_map import ModuleMap
from lorafleet_deployments.models.families import FAMILIES
from lorafleet_store.records import Module
from tests.deployments.intake.conftest import BASE

DOCS = Path(__file__).parents[3] / "docs"


def families_with(column):
    return {name for name, family in FAMILIES.items() if getattr(family, column)}


def documented(format):
    row = re.search(rf"^\| {format} \| (.+?) \|", (DOCS / "adapters.md").read_text(), re.MULTILINE)
    return set(row[1].removeprefix("Those, and ").split(", "))


def test_the_docs_list_the_families_of_each_format():
    assert documented("GGUF") == families_with("gguf")
    assert documented("GGUF") | documented("MLX-LM") == families_with("mlx")
    assert documented("torchtune") == families_with("torchtune")


@pytest.mark.parametrize(
    ("model_type", "rows"),
    [("phi3", slice(3, 6)), ("gpt_oss", slice(1, None, 2)), ("codegen", None)],
)
def test_the_family_decides_where_a_part_lies_in_a_fused_layer(model_type, rows):
    modules = {"model.layers.0.mlp.gate_up_proj": Module(kind="linear", shape=(6, 4))}
    base = BASE.model_copy(update={"model_type": model_type, "modules": modules})
    target = ModuleMap(base).find("model.layers.0.mlp.up_proj")
    assert (target and target.outputs) == rows


@pytest.mark.parametrize(("model_type", "is_found"), [("gpt_oss", True), ("llama", False)])
def test_an_alias_holds_only_in_its_family(model_type, is_found):
    base = BASE.model_copy(update={"model_type": model_type})
    assert bool(ModuleMap(base).find("model.layers.0.attn.q_proj")) == is_found
