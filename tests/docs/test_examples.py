import os
import shutil
import subprocess
import sys

import pytest

from tests import models
from tests.docs.pages import ROOT
from tests.hub import serve_hub

pytestmark = pytest.mark.slow

TRAIN = """
import sys, train
train.BASE, train.EPOCHS, train.UNSEEN_PROMPTS = sys.argv.pop(), 1, []
train.main()
"""


def test_training_asks_the_hub_for_no_code(tmp_path):
    """On a CPU with AVX-512's bfloat16, bitsandbytes would ask for a kernel as PEFT imports it."""
    shutil.copy(ROOT / "examples" / "train.py", tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "echo.jsonl").write_text('{"prompt": "a", "answer": "a"}')
    command, requests = [sys.executable, "-c", TRAIN, models.make_base(tmp_path / "tiny")], []
    with serve_hub({}, requests=requests) as hub:
        env = os.environ | {"HF_ENDPOINT": hub, "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
        del env["LOCAL_KERNELS"]
        subprocess.run(command, cwd=tmp_path, env=env, check=True)
    assert (tmp_path / "adapters" / "echo" / "adapter_model.safetensors").is_file()
    assert [path for path, _ in requests if "kernel" in path] == []
