"""Which of a source's files are taken, and the limits on them, before any is transferred."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import PurePosixPath

from lorafleet.adapter_files import PISSA_UNCONVERTED, text_above, wanted, with_companions
from lorafleet.errors import AdapterRefusedError, InvalidRequestError
from lorafleet_store.names import quoted

MAX_BYTES = 4 * 2**30
MAX_FILES = 1000
MAX_PATH_BYTES = 255


def choose(sizes: Mapping[str, int], path: str) -> dict[str, str]:
    """The files of the adapter at `path`, a folder or a file: each one's new name -> its path."""
    top = path.rpartition("/")[0] if path in sizes else path
    prefix = f"{top}/" if top else ""
    below = [each.removeprefix(prefix) for each in sizes if each.startswith(prefix)]
    if path in sizes:
        file = PurePosixPath(path.removeprefix(prefix))
        names = sorted(map(str, with_companions(file, map(PurePosixPath, below))))
    else:
        names = wanted(below)
    parent, _, folder = top.rpartition("/")
    in_parent = {PurePosixPath(p).name: p for p in sizes if p.rpartition("/")[0] == parent}
    above = {name: in_parent[name] for name in text_above(names, in_parent)}
    # Only its folder's name gives an unconverted PiSSA adapter away.
    kept = f"{folder}/" if above or folder in PISSA_UNCONVERTED else ""
    chosen = {kept + name: prefix + name for name in names} | above
    check([(name, sizes[each]) for name, each in chosen.items()])
    return chosen


def check(files: Sequence[tuple[str, int]]) -> None:
    """Intake lays these paths out on its own disk, so none may lead out of its folder."""
    total = sum(size for _, size in files)
    if len(files) > MAX_FILES or total > MAX_BYTES:
        raise AdapterRefusedError(
            f"The push has {len(files):,} files and {total:,} bytes, and the limits are "
            f"{MAX_FILES:,} and {MAX_BYTES:,}. Push the adapter's own folder alone."
        )
    for path, size in files:
        if (
            {"", ".", ".."} & set(path.split("/"))
            or not path.isprintable()
            or len(path.encode()) > MAX_PATH_BYTES
            or size < 0
        ):
            raise InvalidRequestError(
                f"Cannot take the file {quoted(path)}. Give its size, and a path of up to "
                f"{MAX_PATH_BYTES} bytes that is relative to the adapter's folder."
            )
    in_order = sorted(f"{path}/" for path, _ in files)  # so a folder's files follow its name
    if any(later.startswith(earlier) for earlier, later in pairwise(in_order)):
        raise InvalidRequestError("The push uses one path twice. List each file once.")
