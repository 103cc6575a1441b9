"""Pins a base at its first start, and checks later starts and the configuration against the pin."""

import asyncio
import logging
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from lorafleet.errors import ConfigurationError, CorruptDataError, UnavailableError
from lorafleet_deployments.config import BaseSource, Pool
from lorafleet_deployments.models.files import fingerprint, locate_model
from lorafleet_store.blobs.store import BASES, BlobStore
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.database import translate_redis_errors
from lorafleet_store.records import Base

# The first replica of a base pins it. Every later one must find the same weights.


logger = logging.getLogger(__name__)


def download_base(
    source: BaseSource, pinned: Base | None, token: str | None
) -> tuple[Path, str | None]:
    """The base's folder and commit."""
    return locate_model(source.model, source.revision or (pinned.commit if pinned else None), token)


def check_tokenizer(source: BaseSource, pinned: Base) -> None:
    """A version without a tokenizer of its own means the one that its base had at its push."""
    if source.tokenizer != pinned.tokenizer_from:
        raise ConfigurationError(
            f"The base {source.id} was pinned with `tokenizer: {pinned.tokenizer_from}`, and "
            f"`{source.tokenizer}` could give its adapters other ids. Set it back, or serve the "
            "base under another `id` and push its adapters to that."
        )


async def open_base(
    source: BaseSource, token: str | None, catalog: Catalog, blobs: BlobStore
) -> tuple[Base, Path]:
    pinned = await catalog.base(source.id)
    folder, commit = await asyncio.to_thread(download_base, source, pinned, token)
    found = await asyncio.to_thread(fingerprint, folder)
    describe = partial(_describe, source, folder, commit, found)
    if not pinned:  # a replacement need write nothing, so it starts even if Redis refuses writes
        base, tokenizer = await describe()
        await _store(tokenizer, blobs)
        with translate_redis_errors():
            pinned = await catalog.pin(base)
    check_tokenizer(source, pinned)
    if found != pinned.fingerprint:
        raise ConfigurationError(
            f"The weights of {source.model} are not those that the base {source.id} was pinned "
            "to, so its adapters would answer wrongly. Restore the old weights, or serve the new "
            "ones under another `id`."
        )
    if await _is_spoilt(pinned.text.tokenizer, blobs):  # no push would bring it back
        await _store((await describe())[1], blobs)
    if pinned.text.sampling is None:
        try:
            pinned = await _complete(pinned, (await describe())[0], catalog)
        except (ConfigurationError, UnavailableError) as error:
            logger.warning("%s has no sampling defaults until a later start: %s", source.id, error)
    return pinned, folder


async def _complete(pinned: Base, found: Base, catalog: Catalog) -> Base:
    """An earlier release took neither its sampling defaults nor its template's end of a turn."""
    stops = set(pinned.text.stop_token_ids)
    # The fingerprint does not cover the template, which may now have one for tools around it.
    if (pinned.text.chat_template or "").strip() in (found.text.chat_template or ""):
        stops |= set(found.text.stop_token_ids)
    gained = {"sampling": found.text.sampling, "stop_token_ids": tuple(sorted(stops))}
    completed = pinned.model_copy(update={"text": pinned.text.model_copy(update=gained)})
    with translate_redis_errors():
        await catalog.complete(pinned, completed)
    return completed


async def _is_spoilt(tokenizer: str, blobs: BlobStore) -> bool:
    try:
        with suppress(UnavailableError):  # a replica can serve the base without the store
            async for _ in blobs.stream(BASES, tokenizer):
                pass
    except CorruptDataError:
        return True
    return False


async def _describe(
    source: BaseSource, folder: Path, commit: str | None, fingerprint: str
) -> tuple[Base, bytes]:
    from lorafleet_deployments.models.describe import describe_base  # loads torch

    warn = partial(logger.warning, "The base %s: %s", source.id)
    arguments = (source.id, folder, commit, fingerprint, source.tokenizer, warn)
    return await asyncio.to_thread(describe_base, *arguments)


async def _store(tokenizer: bytes, blobs: BlobStore) -> None:
    """Gateways and intake take it from the store, and so never need the model's files."""
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        await asyncio.to_thread(file.write, tokenizer)
        await blobs.put(BASES, Path(file.name))


# Which numbers of devices a model can be split over.


def tensor_parallel_sizes(num_heads: int, num_kv_heads: int) -> list[int]:
    """Ranks share out the heads evenly. They share out the KV heads, or copy each evenly."""
    return [
        size
        for size in range(1, num_heads + 1)
        if num_heads % size == 0 and (num_kv_heads % size == 0 or size % num_kv_heads == 0)
    ]


def check_tensor_parallel(pool: Pool, base: Base) -> None:
    sizes = tensor_parallel_sizes(base.num_heads, base.num_kv_heads)
    if pool.tensor_parallel not in sizes:
        raise ConfigurationError(
            f"Pool {pool.name} has `tensor_parallel: {pool.tensor_parallel}`, which does not "
            f"divide the {base.num_heads} attention heads and {base.num_kv_heads} KV heads of "
            f"{base.id}. Use one of: {', '.join(map(str, sizes))}."
        )
