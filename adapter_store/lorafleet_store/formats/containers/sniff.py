"""Tells a weights file's container from its content, since names are often wrong."""

from enum import StrEnum
from pathlib import Path


class Container(StrEnum):
    SAFETENSORS = "a safetensors file"
    PICKLE = "a PyTorch pickle"
    GGUF = "a llama.cpp GGUF file"
    TFLITE = "a LiteRT .tflite file"
    NPZ = "an MLX or NumPy .npz file"
    ARCHIVE = "an archive"
    UNKNOWN = "damaged, or in no known format"


COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


def sniff(path: Path) -> Container:
    with path.open("rb") as file:
        start = file.read(512)
    # First, because its header's length may begin with any of the signatures below.
    if start[4:9] == b"\0\0\0\0{":
        return Container.SAFETENSORS
    if start.startswith(b"GGUF"):
        return Container.GGUF
    if start[4:8] == b"TFL3":
        return Container.TFLITE
    if start.startswith(b"PK"):  # a zip, whose first member's name follows
        if b"data.pkl" in start:
            return Container.PICKLE
        return Container.NPZ if b".npy" in start else Container.ARCHIVE
    if start.startswith(COMPRESSED) or start[257:262] == b"ustar":
        return Container.ARCHIVE
    return Container.PICKLE if start.startswith(b"\x80") else Container.UNKNOWN
