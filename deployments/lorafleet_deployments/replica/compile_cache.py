"""Carries what compilers have made from one replica of a pool to the next.

Compilers work in a folder of the replica's own. It is unpacked from a shared volume before they
run, and packed again once the engine has started. They never share the volume itself, since not all
of them are safe to race, and Gaudi's needs file locks that NFS may lack.
"""

import hashlib
import json
import logging
import os
import shutil
import sys
import tarfile
import time
import uuid
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from lorafleet_deployments.config import Pool, Scaled

logger = logging.getLogger(__name__)

VARIABLES = {
    "VLLM_CACHE_ROOT": "{}/vllm",  # its graphs, its tuning and DeepGEMM's kernels
    "TORCHINDUCTOR_CACHE_DIR": "{}/inductor",
    "TRITON_CACHE_DIR": "{}/triton",
    "FLASHINFER_WORKSPACE_BASE": "{}/flashinfer",
    "TILELANG_CACHE_DIR": "{}/tilelang",
    "CUDA_CACHE_PATH": "{}/cuda",  # what the driver compiles from PTX
    "PT_HPU_RECIPE_CACHE_CONFIG": "{}/recipes,false,8192",  # keep what is there, up to 8,192 MB
    "NUMBA_CACHE_DIR": "{}/numba",
}
UNUSED_S = 30 * 24 * 3600  # after which an archive is deleted
# What makes no difference to compiled code.
IGNORED_SETTINGS = {*Scaled.model_fields, "start_first", "stall_s", "disk_cache", "adapters"}


class CompileCache:
    """One replica's compile caches. A fault of the shared volume costs only a cold start."""

    def __init__(self, shared: Path, folder: Path, base: str, pool: Pool) -> None:
        """Compilers keep absolute paths, so only replicas with the same `folder` share caches."""
        self._folder = folder
        self._archive = shared / f"{pool.name}-{_key(folder, base, pool)}.tar"
        self._restored: dict[Path, int] = {}

    def restore(self) -> None:
        """Unpack the pool's caches, and point compilers at them. Call it before importing any."""
        try:
            with tarfile.open(self._archive) as archive:
                archive.extraction_filter = getattr(tarfile, "tar_filter", None)  # from 3.11.4
                archive.extractall(self._folder)
            logger.info("Took the compile caches from %s", self._archive)
        except (OSError, tarfile.TarError) as error:
            shutil.rmtree(self._folder, ignore_errors=True)
            if not isinstance(error, FileNotFoundError):
                logger.warning("Compiling afresh, as %s is unreadable: %s", self._archive, error)
        else:
            with suppress(OSError):
                os.utime(self._archive)
        self._folder.mkdir(exist_ok=True)
        self._restored = self._sizes()
        for name, value in VARIABLES.items():
            os.environ.setdefault(name, value.format(self._folder))

    def save(self) -> None:
        """Replace the pool's archive in one step, if anything new has been compiled."""
        partial = self._archive.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            if self._sizes() == self._restored:
                return
            partial.parent.mkdir(parents=True, exist_ok=True)
            self._delete_unused()
            with partial.open("wb") as file:
                # This format rounds times down. ninja rebuilds what seems newer than it noted.
                with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
                    archive.add(self._folder, ".")
                file.flush()
                os.fsync(file)
            partial.replace(self._archive)
            logger.info("Saved the compile caches in %s", self._archive)
        except OSError as error:
            logger.warning("The next replica will compile again: %s", error)
            with suppress(OSError):
                partial.unlink()

    def _sizes(self) -> dict[Path, int]:
        files = (path for path in self._folder.rglob("*") if path.is_file())
        return {file: file.stat().st_size for file in files if file.suffix != ".log"}

    def _delete_unused(self) -> None:
        for file in self._archive.parent.iterdir():
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > UNUSED_S:
                    file.unlink()


def _key(folder: Path, base: str, pool: Pool) -> str:
    """Hash what compiled code depends on, besides what compilers put in their own keys."""
    packages = sorted(f"{each.name} {each.version}" for each in metadata.distributions())
    gaudis = sorted({f.read_text() for f in Path("/sys/class/accel").glob("*/device/device")})
    settings = pool.model_dump(exclude=IGNORED_SETTINGS)
    parts = (folder, base, settings, sys.version, packages, gaudis)
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]
