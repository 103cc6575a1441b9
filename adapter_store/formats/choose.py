"""Chooses the reader of a weights file by its content, since names are often wrong."""

from collections.abc import Callable
from pathlib import PurePosixPath

from adapter_store.formats import peft
from adapter_store.formats.draft import Saved
from adapter_store.formats.messages import SAVE_WITH_PEFT, quoted
from adapter_store.formats.sniff import Container, sniff
from adapter_store.formats.upload import Upload
from adapter_store.records import Base
from lorafleet.errors import AdapterRefusedError

Reader = Callable[[Upload, PurePosixPath, Base], Saved]


def reader_for(upload: Upload, weights: PurePosixPath) -> Reader:
    container = sniff(upload.use(weights))
    if container in (Container.SAFETENSORS, Container.PICKLE):
        return peft.read
    raise AdapterRefusedError(f"{quoted(str(weights))} is {container}. {SAVE_WITH_PEFT}")
