from contextlib import suppress

import psutil


def is_dead(process):
    """A zombie counts, since some machines never reap orphans."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def those(processes, condition):
    """One that has died since it was listed is left out."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if condition(process):
                found.append(process)
    return found
