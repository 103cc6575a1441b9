"""A disk with no room, as far as this process and its new children can tell."""

import os
import resource
import sys
from contextlib import contextmanager
from unittest import mock

ROOM_BYTES = 64 << 10  # in each file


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
