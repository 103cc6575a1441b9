"""Keeps a run's policies as versions of one adapter, and knows which name stands for which."""

import asyncio
import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lorafleet.adapter_files import ADAPTER_CONFIG
from lorafleet.client import AsyncClient
from lorafleet.errors import InvalidRequestError, NotFoundError
from lorafleet.types import Acceptable, Adapter, Base, Retention, Version

logger = logging.getLogger(__name__)

NAME_LABEL = "loaded_as"
_STEP_IN_NAME = re.compile(r"(?:^trl-policy-v|@)([0-9]{1,18})$")  # TRL's, and ART's
_STEP_IN_PATH = re.compile(r"\bstep_([0-9]{1,18})$")  # prime-rl's


@dataclass(frozen=True)
class Run:
    """Where a trainer's policies go."""

    adapter: str
    base: str
    model: str  # what the trainer calls the base
    keep: int
    accept: Acceptable | None


@dataclass
class Policy:
    """What the trainer last loaded under one name."""

    path: str
    step: int
    digest: str
    version: str = ""  # `adapter@number`; empty until it is known to be in the fleet


def is_reloaded_in_place(name: str) -> bool:
    """Returns whether a name may get other weights, because it holds no step."""
    return not _STEP_IN_NAME.search(name)


class Policies:
    """The names that a trainer has loaded. `state_file` carries them over a restart."""

    def __init__(self, client: AsyncClient, run: Run, state_file: Path | None) -> None:
        self.run = run
        self._client = client
        self._adapter = client.model(run.adapter)
        self._state_file = state_file
        self._loaded = _read_state(state_file) if state_file else {}
        self._pushing = asyncio.Lock()  # so that loads take effect in their order
        self._warned: set[str] = set()
        self._save()  # a folder that cannot be written fails now, not at the first step

    def __contains__(self, name: str) -> bool:
        return name in self._loaded

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaded)

    async def base(self) -> Base:
        """Returns the base with its limits as they are now."""
        for base in await self._client.bases():
            if base.id == self.run.base:
                return base
        raise NotFoundError(f"The fleet no longer serves {self.run.base}.")

    async def require_own_adapter(self) -> None:
        """Refuses an adapter that is in other use, which a run would move and prune."""
        with suppress(NotFoundError):
            await self._adapter.last_push()  # which refuses a wrong name, or a key that cannot push
        await self._own_adapter()

    async def load(self, name: str, path: str) -> None:
        """Pushes a folder. Once this returns, the name stands for those weights."""
        if name in (self.run.model, self.run.base):
            raise InvalidRequestError(f"{name} is the base model. Give the adapter another name.")
        path = str(Path.cwd() / path)  # as a restart in another folder will need it
        async with self._pushing:
            step = self._step_of(name, path)
            version = await self._push(name, path, step, promote=True)
            self._loaded[name] = Policy(path, step, version.digest, _reference(version))
            self._save()
        logger.info("%s is %s", name, _reference(version))

    def unload(self, name: str) -> None:
        """Forgets a name. Its version stays until the retention rule takes it."""
        del self._loaded[name]
        self._save()

    async def pin(self, name: str, missing: str = "") -> str:
        """Returns the fleet's name for exactly these weights: the base, or a numbered version.

        `missing` is an earlier answer that the fleet did not find.
        """
        if name in (self.run.model, self.run.base):
            return self.run.base
        if (policy := self._policy(name)).version in ("", missing):
            async with self._pushing:
                if (policy := self._policy(name)).version in ("", missing):
                    policy.version = _reference(await self._recover(name, policy))
        return policy.version

    async def _recover(self, name: str, policy: Policy) -> Version:
        """Finds a policy's version by its digest, or pushes it again if it has been deleted."""
        adapter = await self._own_adapter()
        versions = adapter.versions if adapter else []
        for version in versions:
            if (version.digest, version.base) == (policy.digest, self.run.base):
                return version
        if await asyncio.to_thread(_holds_adapter, Path(policy.path)):
            version = await self._push(name, policy.path, policy.step, promote=False)
            if version.digest == policy.digest:
                logger.info("%s had been deleted, and is now %s", name, _reference(version))
                return version
            # The folder has other weights now, which must not stay under this step's labels.
            if version.number not in (each.number for each in versions):
                await self._client.model(_reference(version)).delete()
        raise NotFoundError(
            f"The weights of {name} are no longer in the fleet, nor in {policy.path}. Load them "
            f"again, and start the proxy with a --keep above {self.run.keep}."
        )

    async def _push(self, name: str, path: str, step: int, promote: bool) -> Version:
        folder = Path(path)  # and so never an address, which the fleet would fetch
        if not await asyncio.to_thread(_holds_adapter, folder):
            raise InvalidRequestError(
                f"{path} is not a folder with {ADAPTER_CONFIG} and adapter_model.safetensors on "
                "the proxy's machine. Run the proxy beside the trainer, and name a full path.",
                param="lora_path",
            )
        try:
            version = await self._adapter.push(
                folder,
                self.run.base,
                promote=promote,
                accept=self.run.accept,
                labels={NAME_LABEL: name, "step": str(step)},
                keep=_rule_for(await self._own_adapter(), self.run.keep),
            )
        except OSError as error:
            raise InvalidRequestError(f"Cannot read {path}: {error}", param="lora_path") from None
        for warning in set(version.warnings) - self._warned:
            logger.warning("Warning: %s", warning)
        self._warned = set(version.warnings)
        return version

    async def _own_adapter(self) -> Adapter | None:
        """Returns the run's adapter, if it exists. Others may have made it since the start."""
        try:
            adapter = await self._adapter.get()
        except NotFoundError:
            return None
        if not any(NAME_LABEL in version.labels for version in adapter.versions):
            raise InvalidRequestError(
                f"The adapter {self.run.adapter} was not made by a proxy, and a run would replace "
                "its versions. Give the run a new name."
            )
        return adapter

    def _policy(self, name: str) -> Policy:
        if name not in self._loaded:
            raise NotFoundError(
                f"No adapter is loaded as {name!r:.200}. Load it first, or ask for the base model, "
                f"{self.run.model}. The proxy's --model gives the base another name.",
                param="model",
            )
        return self._loaded[name]

    def _step_of(self, name: str, path: str) -> int:
        if found := _STEP_IN_NAME.search(name) or _STEP_IN_PATH.search(Path(path).name):
            return int(found[1])
        return self._loaded[name].step + 1 if name in self._loaded else 0

    def _save(self) -> None:
        if self._state_file:
            state = {name: (p.path, p.step, p.digest) for name, p in self._loaded.items()}
            self._state_file.parent.mkdir(parents=True, exist_ok=True)
            draft = self._state_file.with_suffix(".draft")
            draft.write_text(json.dumps(state))
            draft.replace(self._state_file)


def _rule_for(adapter: Adapter | None, keep: int) -> Retention | None:
    """Returns the rule to push with, if it must change. It keeps all that the owner's rule does."""
    if adapter is None:
        return Retention(keep_last=keep)
    rule = adapter.retention
    return replace(rule, keep_last=keep) if rule and (rule.keep_last or 1) < keep else None


def _read_state(file: Path) -> dict[str, Policy]:
    """Returns the saved names. A damaged file has none, so the trainer is told to load again."""
    with suppress(FileNotFoundError, ValueError, TypeError, AttributeError):
        return {name: Policy(*saved) for name, saved in json.loads(file.read_text()).items()}
    return {}


def _holds_adapter(folder: Path) -> bool:
    with suppress(OSError, ValueError):
        return (folder / ADAPTER_CONFIG).is_file() and any(folder.glob("adapter_model[.-]*"))
    return False


def _reference(version: Version) -> str:
    return f"{version.name}@{version.number}"
