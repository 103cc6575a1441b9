"""From a tenant's folder to the canonical form, by the reader of its format."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from adapter_store.base_weights import BaseWeights
from adapter_store.formats import peft
from adapter_store.formats.canonical import Adapter, Header, Update, write
from adapter_store.formats.messages import SAVE_WITH_PEFT, quoted
from adapter_store.formats.sniff import Container, sniff
from adapter_store.formats.text_files import require_base_text
from adapter_store.formats.upload import Upload
from adapter_store.records import Base
from lorafleet.errors import AdapterRefusedError

Reader = Callable[[Upload, PurePosixPath, Base], dict[str, Update]]

READERS: dict[Container, Reader] = {Container.SAFETENSORS: peft.read_updates}
REMEDIES = {
    Container.PICKLE: "Load it with PEFT and call save_pretrained(), which writes safetensors.",
    Container.ARCHIVE: "Unpack it and push the folder.",
}


@dataclass(frozen=True)
class Target:
    """Whom an adapter is read for, and against what."""

    tenant: str
    base: Base
    tokenizer: Path  # the base's tokenizer.json
    weights: BaseWeights


@dataclass(frozen=True)
class Reading:
    adapter: Adapter
    format: str
    tokenizer: bytes | None  # its own tokenizer.json, which `adapter.header.text` has the digest of
    warnings: tuple[str, ...]
    files: tuple[str, ...]  # those that were read, relative to the folder


def read_adapter(folder: Path, target: Target, output: Path) -> Reading:
    """Writes the canonical file. Raises AdapterRefusedError unless all can be applied exactly."""
    upload, base = Upload(folder), target.base
    weights = upload.find_weights()
    container = sniff(upload.use(weights))
    if container not in READERS:
        raise AdapterRefusedError(
            f"{quoted(str(weights))} is {container}, and only PEFT's safetensors files are read. "
            f"{REMEDIES.get(container, SAVE_WITH_PEFT)}"
        )
    updates = READERS[container](upload, weights, base)
    require_base_text(upload, weights.parent, base.text, target.tokenizer)

    if zeros := [path for path, u in updates.items() if u.b is not None and not u.b.any()]:
        upload.warnings.append(
            f"lora_B is all zeros in {len(zeros)} of {len(updates)} modules, such as {zeros[0]}, "
            "so the adapter changes nothing there. Was it saved before training?"
        )
    write(Header(tenant=target.tenant, base_fingerprint=base.fingerprint), updates.items(), output)
    files = tuple(sorted(map(str, upload.used)))
    return Reading(Adapter(output), "PEFT", None, tuple(upload.warnings), files)
