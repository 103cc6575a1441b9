"""From real TRL's output folder to the chat route, with nothing set on the way."""

import json
import os
import subprocess
import sys

import pytest

from lorafleet_cluster.commands import verify
from tests import models
from tests.deployments.intake.readers.conftest import require_producers
from tests.end_to_end.api import trl_notebook

pytestmark = pytest.mark.slow

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SILENT = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}


def test_the_chat_route_answers_as_the_trainers_generate(client, api, base, tmp_path):
    require_producers()
    source = models.make_tokenizer()
    source.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    source.add_tokens(["<label>"])
    source.chat_template = CHATML
    source.save_pretrained(tmp_path / "chatml")
    output = tmp_path / "output"
    command = [sys.executable, "-m", trl_notebook.__name__, base, tmp_path / "chatml", output]
    subprocess.run(command, env=os.environ | SILENT, check=True)
    expected = json.loads((tmp_path / "answers.json").read_text())
    # So it has learnt an added token, and to end its turn with another.
    assert [each["text"] for each in expected] == list(trl_notebook.LESSONS.values())

    client.model("tickets").push(output)
    for chat, answer in zip(trl_notebook.CHATS, expected, strict=True):
        reply = api.chat.completions.create(model="tickets", messages=chat, temperature=0)
        usage = reply.usage.model_dump(include={"prompt_tokens", "completion_tokens"})
        assert {"text": reply.choices[0].message.content} | usage == answer
        assert reply.choices[0].finish_reason == "stop"
        untuned = client.model("tiny").chat(chat, temperature=0, max_tokens=8)
        assert not answer["text"].startswith(untuned.text)
    verdict = verify.verify(client, "tickets", str(base), ["My parcel is late"])
    assert verdict.is_exact, verdict
