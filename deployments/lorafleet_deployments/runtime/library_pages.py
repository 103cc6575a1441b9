"""Lets go of the pages of shared libraries that a process read only while it started."""

import ctypes
import mmap
import sys
from pathlib import PurePath

import psutil


def release_library_pages() -> None:
    """Unmap libraries' unchanged pages. One that is needed again comes back from the page cache.

    Loading torch's CUDA libraries, Triton and LLVM touches some 300 MB that a step never does.
    Unmapped, they are the first that the system reclaims, and they count against no process.
    """
    if sys.platform != "linux":
        return
    read_only = [
        mapping
        for mapping in psutil.Process().memory_maps(grouped=False)
        if "w" not in mapping.perms and ".so" in PurePath(mapping.path).suffixes
    ]
    # A page that the loader has changed is anonymous or in swap, and would lose the change.
    unchanged = [mapping for mapping in read_only if not (mapping.anonymous or mapping.swap)]
    if unchanged == read_only:  # it always changes some, so this kernel does not say which
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
    for mapping in unchanged:
        start, end = (int(each, 16) for each in mapping.addr.split("-"))
        madvise(start, end - start, mmap.MADV_DONTNEED)
