import hashlib
import json
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.metadata.text_format import read_text_format
from lorafleet_deployments.intake.metadata.trainer_args import read_trainer_args
from lorafleet_deployments.intake.upload import UploadedFiles
from lorafleet_deployments.models.describe import describe_base
from lorafleet_deployments.models.files import locate_model
from lorafleet_deployments.text.sandbox import Sandbox, SandboxLimits
from lorafleet_store.records import Base, Defaults
from tests.default_model import GPT2
from tests.models import make_base

PROMPT = "Call <tool> at 10, Ana! <|start|> é 字"
CHAT = [{"role": "user", "content": PROMPT}]
NAMED = [{"name": "rag", "template": "Documents"}, {"name": "default", "template": "Hi"}]


@dataclass
class Against:
    folder: Path
    base: Base
    tokenizer: Path

    def read(self, folder, subfolder="", **defaults):
        self.upload = UploadedFiles(folder)
        subfolder = PurePosixPath(subfolder)
        trainer_args = read_trainer_args(self.upload, subfolder)
        return read_text_format(
            self.upload, subfolder, self.base, self.tokenizer, trainer_args, Defaults(**defaults)
        )

    def refusal(self, folder, **defaults):
        with pytest.raises(AdapterRefusedError) as refused:
            self.read(folder, **defaults).check_vocabulary(self.base.vocab_size)
        assert "/tmp" not in str(refused.value)
        return str(refused.value)


def against(folder, scratch, tokenizer_from="transformers"):
    base, tokenizer_json = describe_base("base", folder, None, "weights", tokenizer_from)
    (scratch / "tokenizer.json").write_bytes(tokenizer_json)
    return Against(folder, base, scratch / "tokenizer.json")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return against(make_base(tmp_path_factory.mktemp("tiny")), tmp_path_factory.mktemp("blobs"))


@pytest.fixture(scope="module")
def published(published_default, tmp_path_factory):
    folder = published_default or locate_model(GPT2)[0]
    return against(folder, tmp_path_factory.mktemp("blobs"))


@pytest.fixture(scope="module")
def agrees_with_transformers(tiny):
    def check(own, folder):
        oracle = AutoTokenizer.from_pretrained(folder)
        content = own.tokenizer or tiny.tokenizer.read_bytes()
        assert own.format.tokenizer == hashlib.sha256(content).hexdigest()
        tokenizer = Tokenizer.from_buffer(content)
        assert tokenizer.encode(PROMPT).ids == oracle.encode(PROMPT)
        chat = sandbox.render(own.format.chat_template, own.format.special_tokens, CHAT)
        expected = oracle.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        assert tokenizer.encode(chat, add_special_tokens=False).ids == expected
        assert oracle.eos_token_id in own.format.stop_token_ids

    with closing(Sandbox(SandboxLimits())) as sandbox:
        yield check


def amend(file, **settings):
    before = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(before | settings))
