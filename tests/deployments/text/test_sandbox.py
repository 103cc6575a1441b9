"""Real workers: they render and decode as the libraries do, and stop what runs away."""

import random
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
from jinja2 import TemplateError
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from lorafleet_deployments.text.sandbox import OverLimitError, Sandbox, SandboxError, SandboxLimits
from lorafleet_deployments.text.tokenizer import DecodeTable, serialize_decode_table
from tests.processes import is_dead

pytestmark = pytest.mark.slow

LIMITS = SandboxLimits(run_s=0.3, memory_bytes=2**28)
CHAT = [{"role": "system", "content": "<b>'é'</b> & 字"}, {"role": "user", "content": " Hi\n"}]
SPECIAL = {"bos_token": "<s>"}
FOREVER = "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture(scope="module")
def sandbox():
    with closing(Sandbox(LIMITS)) as sandbox:
        yield sandbox


def oracle(template):
    rendered, _ = render_jinja_template(
        [CHAT], chat_template=template, add_generation_prompt=True, **SPECIAL
    )
    return rendered[0]


def tokenizer_with(decoder=None, normalizer=None, pre_tokenizer=None):
    pieces = ["▁", "a", "▁b", "##c", "Ġd", "å", "Ń", "Ĺ", "<0xE5>", "<0xAD>", "<0x97>", " ."]
    tokenizer = Tokenizer(models.BPE({piece: 2 * n for n, piece in enumerate(pieces)}, []))
    tokenizer.decoder, tokenizer.normalizer = decoder, normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    return tokenizer


@pytest.mark.parametrize(
    "template",
    [
        "{{ bos_token }}{{ eos_token }}{{ tools }}{{ documents }}{{ add_generation_prompt }}\n",
        "  {% for m in messages %}\n  {{ m.content | trim }}\r\n  {% endfor %}\n\n",
        "{{ messages | tojson }}{{ messages | tojson(indent=2, sort_keys=true) }}",
        "{{ messages | tojson(true) }}{{ messages | tojson(separators=(',', ':')) }}",
        "{{ strftime_now('%C%%') }}{{ strftime_now is defined }}",
        "{% for n in range(9) %}{% if n == 1 %}{% continue %}{% elif n == 4 %}{% break %}"
        "{% endif %}{{ n }}{% endfor %}",
        "{% set x = 1 %}{%- generation -%} {% set x = 2 %}{{ x }} {% endgeneration %}\n{{ x }}",
        "{% set ns = namespace({'a': 1}, self=2) %}{% set ns.a = 3 %}{{ ns.a }}{{ ns.self }}",
        "{{ dict(a=1) }}{{ dict.fromkeys('ab', 0) }}{{ dict.update is defined }}",
    ],
)
def test_rendering_equals_transformers(sandbox, template):
    assert sandbox.render(template, SPECIAL, CHAT) == oracle(template)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ namespace(_hidden=1) }}", "_hidden"),
        ("{% set ns = namespace() %}{% set ns._hidden = 1 %}", "_hidden"),
    ],
)
def test_it_refuses_what_transformers_refuses(sandbox, template, cause):
    with pytest.raises(TemplateError):
        oracle(template)
    with pytest.raises(SandboxError, match=cause):
        sandbox.render(template, SPECIAL, CHAT)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (FOREVER, "ran past its limit of 0.3 s"),
        ("{{ 9 ** (9 ** 9) }}", "ran past its limit"),
        ("{{ bos_token * 10 ** 9 }}", "ran out of memory"),
        ("{% for _ in range(99999) %}{{ messages }}{% endfor %}", "wrote more than its limit"),
    ],
)
def test_a_runaway_template_is_stopped_and_the_next_one_runs(sandbox, template, cause):
    with pytest.raises(OverLimitError, match=cause):
        sandbox.render(template, SPECIAL, CHAT)
    assert sandbox.render("{{ bos_token }}", SPECIAL, CHAT) == "<s>"


@pytest.mark.parametrize(
    "parts",
    [
        {"pre_tokenizer": pre_tokenizers.Split(Regex("(a|aa)+(?=b)|(a*)*\\2c"), "isolated")},
        {"normalizer": normalizers.Sequence([normalizers.Replace("a", "a" * 999)] * 4)},
    ],
    ids=["backtracks", "expands"],
)
def test_a_runaway_tokenizer_is_stopped(sandbox, tmp_path, parts):
    path = tmp_path / "tokenizer.json"
    tokenizer_with(**parts).save(str(path))
    with pytest.raises(SandboxError):
        sandbox.encode(path, ("a" * 40 + "!") * 100, add_special_tokens=False)
    assert list(sandbox.encode(path, "▁", add_special_tokens=False)) == [0]


def test_a_panic_is_an_error(sandbox, tmp_path):
    path = tmp_path / "tokenizer.json"
    broken = '"normalizer":{"type":"Precompiled","precompiled_charsmap":""}'
    path.write_text(tokenizer_with().to_str().replace('"normalizer":null', broken))
    with pytest.raises(SandboxError, match=r"gave the error.*Precompiled"):
        sandbox.decode_table(path)


LLAMA = [
    decoders.Replace("▁", " "),
    decoders.ByteFallback(),
    decoders.Fuse(),
    decoders.Strip(" ", 1),
]


@pytest.mark.parametrize(
    "decoder",
    [
        None,
        decoders.ByteLevel(),
        decoders.Metaspace(),
        decoders.WordPiece(),
        decoders.Sequence(LLAMA),
    ],
)
def test_a_decode_table_equals_the_tokenizers_own(decoder):
    tokenizer = tokenizer_with(decoder, normalizers.Prepend("▁"))
    tokenizer.add_tokens([AddedToken("<tool> é", normalized=True)])
    tokenizer.add_special_tokens(["<s>", "a", AddedToken("</s>", normalized=True)])
    table, rng = DecodeTable(*serialize_decode_table(tokenizer)), random.Random(0)
    for _ in range(300):
        ids, skip = rng.choices(range(30), k=rng.randrange(8)), rng.random() < 0.5
        assert table.decode(ids, skip) == tokenizer.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize(
    "decoder",
    [
        decoders.Replace("a", "aa"),
        decoders.Replace("", ""),
        decoders.Replace(Regex("a+"), ""),
        decoders.Strip(" ", 1, 1),
        decoders.BPEDecoder(""),
        decoders.Sequence([decoders.Sequence([decoders.Fuse()])]),
        decoders.Sequence([decoders.Fuse()] * 9),
    ],
)
def test_a_decoder_whose_cost_is_not_bounded(decoder):
    with pytest.raises(ValueError, match="its decoder"):
        serialize_decode_table(tokenizer_with(decoder))


def test_a_huge_id_costs_no_table():
    with pytest.raises(ValueError, match="its ids run to"):
        serialize_decode_table(Tokenizer(models.BPE({"a": 2**31}, [])))


def test_a_worker_has_no_secrets_and_ends_with_its_owner():
    script = """
import os
from lorafleet_deployments.text.sandbox import Sandbox, SandboxLimits
os.environ["LORAFLEET_ADMIN_KEY"] = "secret"
sandbox = Sandbox(SandboxLimits())
sandbox.check("")
print(flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as owner:
        owner.stdout.readline()
        (worker,) = psutil.Process(owner.pid).children()
        assert "secret" not in worker.environ().values()
        owner.kill()
    while not is_dead(worker):
        psutil.wait_procs([worker], timeout=0.05)
