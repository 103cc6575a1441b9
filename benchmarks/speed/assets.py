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

from lorafleet_store import base_files
from lorafleet_store.formats import canonical
from lorafleet_store.formats.update import Floats, Update
from lorafleet_store.names import DEFAULT_TENANT
from lorafleet_store.records import Base, Module

WORK = Path.home() / ".cache/lorafleet-benchmarks"
BASE_ID = "base"
STRENGTH = 0.5  # the bound of B. With weak adapters, answers would be equal even without them
WEIGHTS = "adapter_model.safetensors"  # a canonical file, whose factors have PEFT's names


@dataclass(frozen=True)
class Kind:
    name: str
    rank: int
    projections: tuple[str, ...] = ()  # none: all


FULL = Kind("all-r16", 16)
LIGHT = Kind("qv-r8", 8, ("q_proj", "v_proj"))


class Assets:
    def __init__(self, model: str, work: Path) -> None:
        self.model, commit = base_files.locate(model)
        fingerprint = base_files.fingerprint(self.model)
        self.folder = work.resolve() / fingerprint[:12]
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (record := self.folder / "base.json").exists():
            from lorafleet_store.base_model import describe  # loads torch

            with making(record) as file:
                base, _ = describe(BASE_ID, self.model, commit, fingerprint)
                file.write_text(base.model_dump_json())
        self.base = Base.model_validate_json(record.read_text())

    @property
    def token_ids(self) -> range:
        """For prompts: ordinary tokens, and none of the special ones."""
        return range(100, min(self.base.vocab_size, 10_000))

    def modules(self, kind: Kind) -> dict[str, Module]:
        return {
            path: module
            for path, module in self.base.modules.items()
            if module.kind == "linear" and path.endswith(kind.projections or "")
        }

    def adapters(self, kind: Kind, count: int) -> list[Path]:
        """A folder for each, whose name is the adapter's."""
        folders = [self.folder / "adapters" / f"{kind.name}-{n}" for n in range(count)]
        if missing := [folder for folder in folders if not (folder / WEIGHTS).exists()]:
            print(f"Making {len(missing):,} adapters in {self.folder}", file=sys.stderr)
        for folder in missing:
            self._make(kind, folder)
        return folders

    def _make(self, kind: Kind, folder: Path) -> None:
        rng, modules = np.random.default_rng(zlib.crc32(folder.name.encode())), self.modules(kind)

        def update(rows: int, columns: int) -> Update:
            def evenly(shape: Sequence[int], bound: float) -> Floats:
                return (rng.random(shape, np.float32) - np.float32(0.5)) * np.float32(2 * bound)

            a = evenly((kind.rank, columns), 1 / math.sqrt(columns))  # as PEFT starts it
            return Update(a, evenly((rows, kind.rank), STRENGTH))

        targets = sorted({path.rpartition(".")[2] for path in modules})
        config = {"r": kind.rank, "lora_alpha": kind.rank, "target_modules": targets}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "adapter_config.json").write_text(json.dumps(config | {"peft_type": "LORA"}))
        header = canonical.Header(tenant=DEFAULT_TENANT, base_fingerprint=self.base.fingerprint)
        with making(folder / WEIGHTS) as file:
            canonical.write(header, ((p, update(*m.shape)) for p, m in modules.items()), file)


@contextmanager
def making(file: Path) -> Iterator[Path]:
    """So that an interruption leaves no half of a file for the next run to trust."""
    partial = file.with_name(f"partial-{file.name}")
    yield partial
    partial.rename(file)
