"""Brings what vLLM's processes log to the fleet's log, and finds the cause of a failed start.

When a rank fails, the core hears only that it did, and the core's owner hears less still. So each
process loads `logging.json`, which gives vLLM's logger a `LogRelay`.
"""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lorafleet_deployments.runtime import logs

START_FOLDER_VARIABLE = "LORAFLEET_VLLM_START"  # the folder exists only while vLLM is starting
FATAL_LOGGERS = ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")
RANK_HAS_GONE = "WorkerProc initialization failed"
SILENT_DEATH = (
    "One of its processes ended without raising an error. That is usually the kernel killing it "
    "for lack of host memory, or else a crash in a driver or a compiled library."
)


@contextmanager
def watching_start() -> Iterator[None]:
    """Relay vLLM's logs in full during the block, which must come before vLLM is imported."""
    with tempfile.TemporaryDirectory(prefix="lorafleet-vllm-start-") as folder:
        os.environ[START_FOLDER_VARIABLE] = folder
        os.environ["VLLM_LOGGING_CONFIG_PATH"] = str(Path(__file__).with_name("logging.json"))
        os.environ["VLLM_CONFIGURE_LOGGING"] = "1"
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        os.environ.setdefault("PYTHONFAULTHANDLER", "1")  # so that a crash prints where it was
        yield


def cause_of_failure(error: Exception) -> str:
    """Return the first fatal error of this start's processes. `error` is what their owner got."""
    folder = _start_folder()
    if folder and (file := folder / "failure").exists():
        cause = file.read_text()
        return SILENT_DEATH if RANK_HAS_GONE in cause else cause
    return SILENT_DEATH if "Engine core initialization failed" in str(error) else str(error)


class LogRelay(logging.Handler):
    """Copies vLLM's records to the fleet's log.

    Once vLLM has started, a message could quote a prompt. So only errors are copied then, as their
    frames and type.
    """

    def __init__(self) -> None:
        super().__init__()
        try:
            self._file = logs.open_log_file()
        except OSError:  # the replica has said so, and vLLM's own output has every record
            self._file = logging.NullHandler()

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        process = record.processName
        if folder := _start_folder():
            message = record.getMessage()
            if error and record.name in FATAL_LOGGERS and record.levelno >= logging.ERROR:
                # Only the first, since the others fail for want of that process.
                with suppress(OSError), (folder / "failure").open("x") as file:
                    file.write(f"{logs.describe_error(error)} (in {process})")
        elif record.levelno >= logging.ERROR and error:
            message = f"vLLM met an error:\n{logs.redacted_traceback(error)}"
        else:
            return
        copy = {"name": record.name, "levelno": record.levelno, "levelname": record.levelname}
        copy |= {"msg": message, "exc_info": folder and record.exc_info, "vllm_process": process}
        self._file.handle(logging.makeLogRecord(copy))

    def close(self) -> None:
        self._file.close()
        super().close()


def _start_folder() -> Path | None:
    name = os.environ.get(START_FOLDER_VARIABLE)
    return Path(name) if name and Path(name).is_dir() else None
