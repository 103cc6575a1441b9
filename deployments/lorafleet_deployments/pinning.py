"""Pins a base at its first start, and checks later starts and the configuration against the pin.

The first replica of a base records its commit, fingerprint, modules and tokenizer in the catalog.
Every later one must find the same weights.
"""

import asyncio
import logging
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from lorafleet.errors import ConfigurationError, CorruptDataError, UnavailableError
from lorafleet_deployments.config import BaseSource, Pool
from lorafleet_deployments.models.files import extend_fingerprint, fingerprint, locate_model
from lorafleet_store.blobs.store import BASES, BlobStore
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.database import translate_redis_errors
from lorafleet_store.records import Base

logger = logging.getLogger(__name__)


async def open_base(
    source: BaseSource,
    token: str | None,
    catalog: Catalog,
    blobs: BlobStore,
    hashes: Path | None = None,
    on_stage: Callable[[str], None] = lambda stage: None,
) -> tuple[Base, Path]:
    """Returns a base's record and folder. It pins the base, or checks it against its pin.

    `hashes` is the folder in which the hashes of its files are remembered.
    """
    pinned = await catalog.base(source.id)
    on_stage("fetching the base")
    folder, commit = await asyncio.to_thread(download_base, source, pinned, token)
    on_stage("checking the weights")
    of_weights = await asyncio.to_thread(fingerprint, folder, hashes)
    found_fingerprint = await asyncio.to_thread(extend_fingerprint, of_weights, folder)
    describe = partial(_describe, source, folder, commit, found_fingerprint)
    if not pinned:  # later replicas write nothing, so they start even if Redis refuses writes
        base, tokenizer = await describe()
        await _store_tokenizer(tokenizer, blobs)
        with translate_redis_errors():
            pinned = await catalog.pin(base)
    check_tokenizer(source, pinned)
    if pinned.fingerprint not in (found_fingerprint, of_weights):  # earlier releases pinned that
        raise ConfigurationError(
            f"The weights of {source.model} are not those that the base {source.id} was pinned "
            "to, so its adapters would answer wrongly. Restore the old weights, or serve the new "
            "ones under another `id`."
        )
    if await _is_lost(pinned.text.tokenizer, blobs):  # no push would bring it back
        await _store_tokenizer((await describe())[1], blobs)
    has_unread_quantization = found_fingerprint != pinned.fingerprint and not pinned.quantization
    if pinned.text.sampling is None or has_unread_quantization:
        try:
            pinned = await _upgrade_pin(pinned, (await describe())[0], catalog)
        except (ConfigurationError, UnavailableError) as error:
            logger.warning(
                "The record of %s is incomplete until a later start: %s", source.id, error
            )
    return pinned, folder


def download_base(
    source: BaseSource, pinned: Base | None, token: str | None
) -> tuple[Path, str | None]:
    """Returns the base's folder and commit: the configured revision, or else the pinned one."""
    return locate_model(source.model, source.revision or (pinned.commit if pinned else None), token)


def check_tokenizer(source: BaseSource, pinned: Base) -> None:
    """Rejects a `tokenizer` setting other than the one that the base was pinned with.

    A version without a tokenizer of its own relies on the one that its base had at its push.
    """
    if source.tokenizer != pinned.tokenizer_from:
        raise ConfigurationError(
            f"The base {source.id} was pinned with `tokenizer: {pinned.tokenizer_from}`, and "
            f"`{source.tokenizer}` could give its adapters other ids. Set it back, or serve the "
            "base under another `id` and push its adapters to that."
        )


def tensor_parallel_sizes(num_heads: int, num_kv_heads: int) -> list[int]:
    """Returns the numbers of devices that a model can be split over.

    Ranks share out the heads evenly. They share out the KV heads, or copy each evenly.
    """
    return [
        size
        for size in range(1, num_heads + 1)
        if num_heads % size == 0 and (num_kv_heads % size == 0 or size % num_kv_heads == 0)
    ]


def check_tensor_parallel(pool: Pool, base: Base) -> None:
    """Rejects a pool whose `tensor_parallel` does not fit the base's heads."""
    sizes = tensor_parallel_sizes(base.num_heads, base.num_kv_heads)
    if pool.tensor_parallel not in sizes:
        raise ConfigurationError(
            f"Pool {pool.name} has `tensor_parallel: {pool.tensor_parallel}`, which does not "
            f"divide the {base.num_heads} attention heads and {base.num_kv_heads} KV heads of "
            f"{base.id}. Use one of: {', '.join(map(str, sizes))}."
        )


async def _upgrade_pin(pinned: Base, found: Base, catalog: Catalog) -> Base:
    """Adds what an earlier release left out: sampling defaults, end of turn and quantization."""
    stops = set(pinned.text.stop_token_ids)
    # The fingerprint does not cover the template, which may now have one for tools around it.
    if (pinned.text.chat_template or "").strip() in (found.text.chat_template or ""):
        stops |= set(found.text.stop_token_ids)
    gained = {"sampling": found.text.sampling, "stop_token_ids": tuple(sorted(stops))}
    text = pinned.text.model_copy(update=gained) if pinned.text.sampling is None else pinned.text
    completed = pinned.model_copy(update={"text": text, "quantization": found.quantization})
    with translate_redis_errors():
        await catalog.complete(pinned, completed)
    return completed


async def _is_lost(tokenizer: str, blobs: BlobStore) -> bool:
    """Returns whether the tokenizer's blob is missing or corrupt."""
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


async def _store_tokenizer(tokenizer: bytes, blobs: BlobStore) -> None:
    """Stores the tokenizer for gateways and intake, which thus never need the model's files."""
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        await asyncio.to_thread(file.write, tokenizer)
        await blobs.put(BASES, Path(file.name))
