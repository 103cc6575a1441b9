from contextlib import suppress

import psutil


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def vllm_processes(owner=None):
    """The cores and ranks under a process, by their titles."""
    found = {}
    for process in psutil.Process(owner).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if (title := " ".join(process.cmdline()).strip()).startswith("VLLM::"):
                found[title.removeprefix("VLLM::")] = process
    return found
