"""The work that touches tenants' bytes. Each job imports what it needs once it is in its worker."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field

from lorafleet_deployments.intake import listing
from lorafleet_store.mixing.recipe import Recipe
from lorafleet_store.records import Base, Content, PushOptions, Record

if TYPE_CHECKING:
    from lorafleet_store.formats.canonical import Adapter

INTAKE_VERSION = 2


class Result(Record):
    content: Content | None = None  # of the canonical file, if the job wrote one
    format: str = ""
    modules: dict[str, int] = Field({})  # the rank of each that it changes; 0 if it has no factors
    warnings: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # the paths under the job's folder that were read
    uri: str | None = None  # with its revision resolved to a commit
    size_bytes: int = 0  # of the files there, if they were only measured
    relative_error: float = 0
    other_base: str = ""


class Download(Record):
    kind: Literal["download"] = "download"
    uri: str
    token: str | None = Field(None, repr=False)
    folder: Path
    only_measures: bool = False

    def run(self) -> Result:
        from lorafleet_deployments.intake import hub

        if self.only_measures:
            uri, size_bytes = hub.measure(self.uri, self.token)
            return Result(uri=uri, size_bytes=size_bytes)
        return Result(uri=hub.download(self.uri, self.folder, self.token))


class OnBase(Record):
    base: Base
    base_folder: Path | None = None  # a job that turns out to need it says so
    adapter: Path  # the canonical file
    tokenizer: Path  # a tokenizer.json: the base's, until an adapter's own replaces it

    def with_weights(self, base_folder: Path) -> Self:
        return self.model_copy(update={"base_folder": base_folder})

    def _describe(self, adapter: "Adapter") -> Result:
        with self.adapter.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        vocab_size = adapter.vocab_size(self.base)
        content = Content(
            tenant=adapter.header.tenant,
            base=self.base.id,
            digest=digest,
            size_bytes=self.adapter.stat().st_size,
            rank=adapter.rank,
            features=adapter.features(self.base),
            text=adapter.header.text,
            vocab_size=vocab_size if vocab_size > self.base.vocab_size else None,
        )
        ranks = {module: parts.get("a", (0, 0))[-2] for module, parts in adapter.shapes.items()}
        return Result(content=content, modules=ranks)


class Convert(OnBase):
    kind: Literal["convert"] = "convert"
    tenant: str
    folder: Path
    base_config: Path | None = None  # as with `base_folder`
    base_names: tuple[str, ...] = ()
    options: PushOptions = PushOptions()

    def with_config(self, base_config: Path) -> Self:
        return self.model_copy(update={"base_config": base_config})

    def run(self) -> Result:
        from lorafleet_store.base_weights import BaseWeights
        from lorafleet_store.formats.archives.unpack import unpack
        from lorafleet_store.formats.convert import Target, read_adapter

        unpack(self.folder, listing.MAX_BYTES, listing.MAX_FILES)
        weights = BaseWeights(self.base, self.base_folder)
        asked = (self.base_config, self.base_names, self.options)
        target = Target(self.tenant, self.base, self.tokenizer, weights, *asked)
        reading = read_adapter(self.folder, target, self.adapter)
        if reading.tokenizer:
            self.tokenizer.write_bytes(reading.tokenizer)
        kept = ("format", "warnings", "files", "other_base")
        found = {name: getattr(reading, name) for name in kept}
        return self._describe(reading.adapter).model_copy(update=found)


class Merge(OnBase):
    kind: Literal["merge"] = "merge"
    parts: tuple[tuple[Path, float], ...]  # the first gives its text format
    recipe: Recipe

    def run(self) -> Result:
        from lorafleet_store.formats.canonical import Adapter
        from lorafleet_store.mixing.merge import write_merge

        parts = [(Adapter(file), scale) for file, scale in self.parts]
        counted = [(adapter, scale) for adapter, scale in parts if scale]
        error = write_merge(counted, self.recipe, parts[0][0].header, self.adapter)
        return self._describe(Adapter(self.adapter)).model_copy(update={"relative_error": error})


class Export(OnBase):
    kind: Literal["export"] = "export"
    format: Literal["peft", "gguf", "litert"]
    folder: Path

    def run(self) -> Result:
        from lorafleet_store.base_weights import BaseWeights
        from lorafleet_store.formats.canonical import Adapter
        from lorafleet_store.formats.export import export

        weights = BaseWeights(self.base, self.base_folder)
        export(self.format, Adapter(self.adapter), self.base, weights, self.tokenizer, self.folder)
        return Result(files=tuple(sorted(file.name for file in self.folder.iterdir())))


Job = Download | Convert | Merge | Export
