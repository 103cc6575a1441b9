"""Ties vLLM's core process to the process that starts it.

Left alone, the core outlives an owner that is killed and keeps its devices. And when it cannot
start, it tells its owner only to read the log.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

POLL_S = 0.2


class Lifeline(dict[str, Any]):
    """Stands in for vLLM's `additional_config`, and acts when the core unpickles that.

    vLLM has no hook that runs so early: before the core waits on its owner or takes a device.
    """

    def __init__(self, config: dict[str, Any], folder: Path, set_up: Callable[[], None]) -> None:
        """`set_up` is pickled too, and runs in the core."""
        super().__init__(config)
        self._set_up = set_up
        self._folder = folder

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (dict(self), os.getpid(), self._folder, self._set_up)

    def processes(self) -> list[psutil.Process]:
        """The core and its workers, if they are running."""
        try:
            core = psutil.Process(int((self._folder / "pid").read_text()))
            return [core, *core.children(recursive=True)]
        except (FileNotFoundError, psutil.NoSuchProcess):
            return []

    def cause_of_failure(self) -> str | None:
        file = self._folder / "failure"
        return file.read_text() if file.exists() else None


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _attach(
    config: dict[str, Any], owner: int, folder: Path, set_up: Callable[[], None]
) -> dict[str, Any]:
    def note_failure(record: logging.LogRecord) -> bool:
        if record.exc_info:
            with suppress(FileNotFoundError):  # the folder goes once the core has started
                (folder / "failure").write_text(str(record.exc_info[1]))
        return True

    if os.getpid() != owner:  # the owner gets here by copying the configuration
        threading.Thread(target=_die_with, args=(owner,), name="lifeline", daemon=True).start()
        (folder / "pid").write_text(str(os.getpid()))
        # A filter, because vLLM removes handlers when it sets up its logging.
        logging.getLogger("vllm.v1.engine.core").addFilter(note_failure)
        set_up()
    return config


def _die_with(owner: int) -> None:
    # Not PR_SET_PDEATHSIG, which fires when the owner's starting thread ends.
    while os.getppid() == owner:
        time.sleep(POLL_S)
    core = psutil.Process()
    kill([*core.children(recursive=True), core])
