"""A disk with no room, as far as this process and its new children can tell."""

import os
import resource
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

ROOM_BYTES = 64 << 10  # in each file


class SmallDisk:
    """A folder's files as all that is on a disk of that size, for this process."""

    def __init__(self, folder, size):
        self.folder, self.size, self.least_free = folder, size, size

    def free(self):
        sizes = {}  # by inode, since a hard link takes no room
        for top, _, names in os.walk(self.folder):
            for name in names:
                with suppress(FileNotFoundError):
                    status = Path(top, name).stat()
                    sizes[status.st_ino] = status.st_size
        used = sum(sizes.values())
        self.least_free = min(self.least_free, self.size - used)
        return self.size - used

    def mounted(self):
        def statvfs(_):
            return SimpleNamespace(f_frsize=1, f_blocks=self.size, f_bavail=self.free())

        return mock.patch("os.statvfs", statvfs)


@contextmanager
def full_disk():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with (  # Python does not notice when it has written only a part of a .pyc
        mock.patch.dict(os.environ, PYTHONDONTWRITEBYTECODE="1"),
        mock.patch.object(sys, "dont_write_bytecode", True),
    ):
        resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM_BYTES, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
