"""What the manual names, exists: pages, headings, files, commands, flags and settings."""

import re
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from subprocess import check_output

import pytest
import yaml

from lorafleet.cli import GROUPS, main
from lorafleet_cluster import config
from lorafleet_cluster.simulator.hardware import HardwareModel
from tests.docs.pages import PAGES, ROOT

each_page = pytest.mark.parametrize("page", PAGES.values(), ids=repr)
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")


def anchors(page):
    headings = [text for opening, text in pairwise(page.tokens) if opening.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", each.content.lower()).replace(" ", "-") for each in headings}


def spans(page):
    return [span.content for span in page.inline("code_inline")]


@each_page
def test_its_links_lead_somewhere(page):
    for link in page.inline("link_open", "image"):
        target = link.attrs.get("href") or link.attrs["src"]
        if not target.startswith("https://"):
            path, _, anchor = target.partition("#")
            file = page.file.parent / path if path else page.file
            assert file.exists(), target
            assert not anchor or anchor in anchors(PAGES[file.name]), target


def test_the_readme_links_to_every_page():
    linked = {Path(link.attrs["href"]).name for link in PAGES["README.md"].inline("link_open")}
    assert set(PAGES) - linked == {"README.md"}


def test_the_source_files_that_it_names_exist():
    files = check_output(["git", "ls-files"], cwd=ROOT, text=True).split()
    # A test's file may share a source file's name, so it counts only by its whole path.
    tree = "".join(f"/{file}\n" for file in files if not file.startswith("tests/"))
    tests = "".join(f"\n{file}" for file in files)
    packages = "|".join({file.partition("/")[0] for file in files})
    source = re.compile(rf"[\w/]+\.py|({packages})/[\w/.-]*")
    named = {span for page in PAGES.values() for span in spans(page) if source.fullmatch(span)}
    assert len(named) > 50
    assert {name for name in named if f"/{name}" not in tree and f"\n{name}" not in tests} == set()


@each_page
def test_the_command_line_has_its_verbs_and_flags(page, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    texts = page.commands + spans(page)
    for call in filter(
        None, (re.search(r"^(?:\w+=\S+ )*lorafleet ([a-z].*)", text) for text in texts)
    ):
        words = call[1].split()
        with pytest.raises(SystemExit) as ending:
            main([*words[: 2 if words[0] in GROUPS else 1], "--help"])
        assert ending.value.code == 0, call[0]
        assert set(FLAG.findall(call[1])) <= set(FLAG.findall(capsys.readouterr().out)), call[0]


@each_page
def test_the_benchmarks_have_its_flags(page):
    for call in filter(None, (re.search(r"python -m (\S+)(.*)", each) for each in page.commands)):
        file = Path(find_spec(call[1]).origin)
        source = (file.with_name("__main__.py") if file.stem == "__init__" else file).read_text()
        assert [flag for flag in FLAG.findall(call[2]) if f'"{flag}"' not in source] == []


@each_page
def test_its_configurations_are_valid(page):
    for settings in (yaml.safe_load(block.content) for block in page.blocks("yaml")):
        if "step" in settings:
            HardwareModel.model_validate(settings)
        elif "pools" in settings:
            config.validate_config({"bases": [{"model": "acme/model", **settings}]})
        else:
            config.validate_config(settings)
