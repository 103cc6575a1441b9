"""A base model and random adapters for it, made once and kept in a work folder."""

import json
import math
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.speed.shapes import SHAPES
from lorafleet_deployments.models import files
from lorafleet_store.names import DEFAULT_TENANT
from lorafleet_store.records import Base, Module
from lorafleet_store.tensors import canonical
from lorafleet_store.tensors.module_update import Floats, ModuleUpdate

WORK = Path.home() / ".cache/lorafleet-benchmarks"
BASE_ID = "base"
STRENGTH = 0.5  # the bound of B. With weak adapters, answers would be equal even without them
WEIGHTS = "adapter_model.safetensors"  # a canonical file, whose factors have PEFT's names


@dataclass(frozen=True)
class AdapterShape:
    name: str
    rank: int
    projections: tuple[str, ...] = ()  # none: all
    item_bytes: int = 4  # 2: its values fit bfloat16


FULL = AdapterShape("all-r16", 16)
FULL_BFLOAT16 = AdapterShape("all-r16-bf16", 16, item_bytes=2)
LIGHT = AdapterShape("qv-r8", 8, ("q_proj", "v_proj"))


class Assets:
    def __init__(self, model: str, work: Path) -> None:
        if model in SHAPES:
            model = str(_random_base(model, work))
        self.model, commit = files.locate_model(model)
        fingerprint = files.fingerprint(self.model, work / "hashes")
        self.folder = work.resolve() / fingerprint[:12]
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (record := self.folder / "base.json").exists():
            from lorafleet_deployments.models.describe import describe_base  # loads torch

            with writing_atomically(record) as file:
                base, _ = describe_base(BASE_ID, self.model, commit, fingerprint)
                file.write_text(base.model_dump_json())
        self.base = Base.model_validate_json(record.read_text())

    @property
    def token_ids(self) -> range:
        """For prompts: ordinary tokens, and none of the special ones."""
        return range(100, min(self.base.vocab_size, 10_000))

    def modules(self, kind: AdapterShape) -> dict[str, Module]:
        return {
            path: module
            for path, module in self.base.modules.items()
            if module.kind == "linear" and path.endswith(kind.projections or "")
        }

    def adapters(self, kind: AdapterShape, count: int) -> list[Path]:
        """Make any missing adapters, and return their folders, each named after its adapter."""
        folders = [self.folder / "adapters" / f"{kind.name}-{n}" for n in range(count)]
        if missing := [folder for folder in folders if not (folder / WEIGHTS).exists()]:
            print(f"Making {len(missing):,} adapters in {self.folder}", file=sys.stderr)
        for folder in missing:
            self._make(kind, folder)
        return folders

    def _make(self, kind: AdapterShape, folder: Path) -> None:
        rng, modules = np.random.default_rng(zlib.crc32(folder.name.encode())), self.modules(kind)

        def update(rows: int, columns: int) -> ModuleUpdate:
            def evenly(shape: Sequence[int], bound: float) -> Floats:
                values = (rng.random(shape, np.float32) - np.float32(0.5)) * np.float32(2 * bound)
                kept_bits = -1 << 8 * (4 - kind.item_bytes)
                return (values.view(np.int32) & kept_bits).view(np.float32)

            a = evenly((kind.rank, columns), 1 / math.sqrt(columns))  # as PEFT starts it
            return ModuleUpdate(a, evenly((rows, kind.rank), STRENGTH))

        targets = sorted({path.rpartition(".")[2] for path in modules})
        config = {"r": kind.rank, "lora_alpha": kind.rank, "target_modules": targets}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "adapter_config.json").write_text(json.dumps(config | {"peft_type": "LORA"}))
        header = canonical.CanonicalHeader(
            tenant=DEFAULT_TENANT, base_fingerprint=self.base.fingerprint
        )
        with writing_atomically(folder / WEIGHTS) as file:
            canonical.write_canonical(
                header, ((p, update(*m.shape)) for p, m in modules.items()), file
            )


def _random_base(name: str, work: Path) -> Path:
    if not (folder := work / name).exists():
        from benchmarks.speed import random_base  # loads torch

        print(f"Making {folder}", file=sys.stderr)
        with writing_atomically(folder) as partial:
            random_base.write(SHAPES[name], partial)
    return folder


@contextmanager
def writing_atomically(file: Path) -> Iterator[Path]:
    """Yield a temporary path, then rename it, so that an interruption leaves no partial file."""
    partial = file.with_name(f"partial-{file.name}")
    yield partial
    partial.rename(file)
