"""Handles on a model's name, with the verbs that generate, push, pull and release."""

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from typing import Any, Unpack, get_args

from lorafleet._checks import ADAPTERS, INTEGER, WEIGHTS, check
from lorafleet._convert import (
    Accept,
    Chat,
    Keep,
    Labels,
    Text,
    build,
    chat_prompt,
    duration,
    each,
    enum_value,
    expected_alias,
    generate_request,
    label_texts,
    nothing,
    one,
    parse,
    prompt_list,
    push_options,
    retention_fields,
    text_prompt,
)
from lorafleet._files import Upload, save_files
from lorafleet._in_memory import MemoryOptions
from lorafleet._transport import AsyncTransport, Result, StreamCall, Transport, UnaryCall
from lorafleet._verbs import Handle, Via, verb
from lorafleet.types import (
    Adapter,
    AdapterConfig,
    AdapterSource,
    Alias,
    Defaults,
    Generation,
    GenerationOptions,
    Merged,
    MergeMethod,
    OnProgress,
    PullFormat,
    Push,
    Retention,
    ScaledAdapter,
    Tokenizer,
    Version,
)
from lorafleet.v1 import adapters_pb2 as pb
from lorafleet.v1.inference_pb2 import (
    GenerateRequest,
    GenerateResponse,
    Prompt,
    StreamGenerateRequest,
)


class _ModelVerbs(Handle[Via]):
    """The verbs that `Model` and `AsyncModel` share: all but push and pull."""

    @verb
    def complete(self, prompt: Text, **options: Unpack[GenerationOptions]) -> UnaryCall[Generation]:
        """Continues text or token ids as they stand."""
        return self._generate([text_prompt(prompt)], 1, options, _first_generation)

    @verb
    def chat(self, messages: Chat, **options: Unpack[GenerationOptions]) -> UnaryCall[Generation]:
        """Answers a conversation, or a string as the user's only message."""
        return self._generate([chat_prompt(messages)], 1, options, _first_generation)

    @verb
    def complete_many(
        self, prompts: Iterable[Text], n: int = 1, **options: Unpack[GenerationOptions]
    ) -> UnaryCall[list[Generation]]:
        """Gives `n` answers to the first prompt, then `n` to the second, and so on."""
        return self._generate(prompt_list(text_prompt, prompts), n, options, _all_generations)

    @verb
    def chat_many(
        self, chats: Iterable[Chat], n: int = 1, **options: Unpack[GenerationOptions]
    ) -> UnaryCall[list[Generation]]:
        """Gives `n` answers to the first conversation, then `n` to the second, and so on."""
        return self._generate(prompt_list(chat_prompt, chats), n, options, _all_generations)

    @verb
    def stream_complete(
        self, prompt: Text, n: int = 1, **options: Unpack[GenerationOptions]
    ) -> StreamCall[Generation]:
        """Like `complete`, in parts. Closing or dropping the iterator cancels the request.

        The parts of `n` answers come mixed, and `index` tells them apart.
        """
        return self._stream(text_prompt(prompt), n, options)

    @verb
    def stream_chat(
        self, messages: Chat, n: int = 1, **options: Unpack[GenerationOptions]
    ) -> StreamCall[Generation]:
        """Like `chat`, in parts, as `stream_complete` gives them."""
        return self._stream(chat_prompt(messages), n, options)

    @verb
    def get(self) -> UnaryCall[Adapter]:
        """Returns the adapter with all its versions and aliases."""
        request = pb.GetAdapterRequest(name=self.name)
        return UnaryCall("GetAdapter", request, one(Adapter), may_retry=True)

    @verb
    def last_push(self) -> UnaryCall[Push]:
        """Returns how the latest push went. A fully uploaded push goes on without its client."""
        return UnaryCall("GetPush", pb.GetPushRequest(name=self.name), one(Push), may_retry=True)

    @verb
    def merge(
        self,
        adapters: Sequence[ScaledAdapter],
        method: MergeMethod = "sum",
        *,
        rank: int | None = None,
        density: float | None = None,
        seed: int | None = None,
        promote: bool = True,
        labels: Labels = None,
    ) -> UnaryCall[Merged]:
        """Adds a version that merges these adapters. Only the method `sum` is exact."""
        check("adapters", adapters, ADAPTERS)
        request = build(
            pb.MergeAdaptersRequest,
            name=self.name,
            adapters=ADAPTERS.encode(adapters),
            method=enum_value("method", method, get_args(MergeMethod)),
            rank=rank,
            density=density,
            seed=seed,
            no_promote=not promote,
            labels=label_texts(labels),
        )
        return UnaryCall("MergeAdapters", request, one(Merged), may_retry=False)

    @verb
    def promote(self, version: int) -> UnaryCall[Alias]:
        """Gives one version all the traffic of this alias: `support` or `support@canary`."""
        check("version", version, INTEGER)
        return self._set_alias({version: 1})

    @verb
    def split(self, weights: Mapping[int, float]) -> UnaryCall[Alias]:
        """Shares this alias's traffic among versions, as in `{2: 90, 3: 10}`."""
        check("weights", weights, WEIGHTS)
        return self._set_alias(dict(weights))

    @verb
    def rollback(
        self, expected: Alias | int | Mapping[int, float] | None = None
    ) -> UnaryCall[Alias]:
        """Ends this alias's canary, or undoes its last promotion: see `Alias.previous`.

        `expected` is the alias as you last saw it, its one version, or its split. If it has moved
        since, nothing is done and `AliasMovedError` is raised.
        """
        seen = None if expected is None else expected_alias(expected)
        request = build(pb.RollBackAliasRequest, alias=self.name, expected=seen)
        return UnaryCall("RollBackAlias", request, one(Alias), may_retry=False)

    @verb
    def prune(
        self,
        keep_last: int | None = None,
        older_than: timedelta | None = None,
        *,
        dry_run: bool = False,
    ) -> UnaryCall[list[Version]]:
        """Deletes the versions that every rule given allows and nothing needs, and returns them."""
        request = build(
            pb.PruneVersionsRequest,
            name=self.name,
            keep_last=keep_last,
            older_than=duration("older_than", older_than),
            dry_run=dry_run,
        )
        return UnaryCall("PruneVersions", request, each(Version, "versions"), may_retry=dry_run)

    @verb
    def retain(self, keep: Keep) -> UnaryCall[None]:
        """Sets which versions outlast each later push: a number of the newest, or None for all.

        A `Retention` can also keep some of the older ones.
        """
        fields = retention_fields(Retention() if keep is None else keep)
        request = build(pb.SetRetentionRequest, name=self.name, **fields)
        return UnaryCall("SetRetention", request, nothing, may_retry=True)

    @verb
    def warm(self, copies: int = 1) -> UnaryCall[list[str]]:
        """Brings the adapter to up to this many replicas now, and returns their ids."""
        request = build(pb.WarmAdapterRequest, model=self.name, copies=copies)
        return UnaryCall("WarmAdapter", request, lambda reply: list(reply.replicas), may_retry=True)

    @verb
    def delete(self) -> UnaryCall[None]:
        """Deletes the adapter, or on `support@3` that version, or on `support@canary` that alias.

        A version that an alias points at raises `VersionInUseError`.
        """
        name, at, suffix = self.name.partition("@")
        if suffix.isascii() and suffix.isdecimal():
            version = build(pb.DeleteVersionRequest, name=name, number=int(suffix))
            return UnaryCall("DeleteVersion", version, nothing, may_retry=False)
        if at:
            alias = pb.DeleteAliasRequest(alias=self.name)
            return UnaryCall("DeleteAlias", alias, nothing, may_retry=False)
        return UnaryCall(
            "DeleteAdapter", pb.DeleteAdapterRequest(name=name), nothing, may_retry=False
        )

    def _generate(
        self,
        prompts: list[Prompt],
        n: int,
        options: GenerationOptions,
        read: Callable[[Any], Result],
    ) -> UnaryCall[Result]:
        request = generate_request(GenerateRequest, self.name, prompts, n, options)
        return UnaryCall("Generate", request, read, options.get("timeout"), may_retry=True)

    def _stream(self, prompt: Prompt, n: int, options: GenerationOptions) -> StreamCall[Generation]:
        request = generate_request(StreamGenerateRequest, self.name, [prompt], n, options)
        return StreamCall("StreamGenerate", request, one(Generation), n, options.get("timeout"))

    def _set_alias(self, weights: dict[int, float]) -> UnaryCall[Alias]:
        request = build(pb.SetAliasRequest, alias=self.name, weights=weights)
        return UnaryCall("SetAlias", request, one(Alias), may_retry=True)


class Model(_ModelVerbs[Transport]):
    """A handle on a name. The adapter need not exist yet: `push` makes it."""

    def push(
        self,
        source: AdapterSource,
        base: str | None = None,
        *,
        on_progress: OnProgress | None = None,
        hub_token: str | None = None,
        promote: bool = True,
        accept: Accept = None,
        defaults: Defaults | None = None,
        labels: Labels = None,
        keep: Keep = None,
        config: AdapterConfig | None = None,
        adapter_name: str | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> Version:
        """Adds a version, and returns once it can be called.

        `source` is a folder, a file, an archive, or an `hf://`, `s3://` or `gs://` address.
        It may also be in memory: a PEFT model, of which `adapter_name` or else the active adapter
        is sent, or a state dict with its `config`. Leave its tensors alone until this returns.
        Give its `tokenizer` too, if that or its chat template differs from the base's.
        `hub_token` opens a private repository. The fleet uses it once and does not keep it.
        `on_progress(sent, total)` hears of uploaded bytes, on another thread.
        Without `promote`, the name stays where it is, and the version answers to `name@number`.
        `accept="other-base"` serves an adapter that was trained on another base, and says so.
        `defaults` are for what its requests leave unset, and go over what its files say.
        `labels` note such things as its run and step. Other labels make another version.
        `keep` sets the adapter's rule as `retain` does, starting with this push.
        """
        options = push_options(accept, defaults, promote, labels, keep)
        memory = MemoryOptions(config, adapter_name, tokenizer)
        upload = Upload(self.name, source, base, on_progress, hub_token, options, memory)
        return self._transport.push(upload)

    def pull(self, folder: str | os.PathLike[str], format: PullFormat = "peft") -> list[Path]:
        """Writes the version into a new or an empty folder, and returns its files."""
        chosen = enum_value("format", format, get_args(PullFormat))
        request = build(pb.PullAdapterRequest, model=self.name, format=chosen)
        stream = StreamCall("PullAdapter", request, lambda reply: reply)
        with closing(self._transport.stream(stream)) as replies:
            return save_files(replies, folder)


class AsyncModel(_ModelVerbs[AsyncTransport]):
    """Like `Model`, with verbs to await and streams for `async for`."""

    async def push(
        self,
        source: AdapterSource,
        base: str | None = None,
        *,
        on_progress: OnProgress | None = None,
        hub_token: str | None = None,
        promote: bool = True,
        accept: Accept = None,
        defaults: Defaults | None = None,
        labels: Labels = None,
        keep: Keep = None,
        config: AdapterConfig | None = None,
        adapter_name: str | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> Version:
        options = push_options(accept, defaults, promote, labels, keep)
        memory = MemoryOptions(config, adapter_name, tokenizer)
        upload = await asyncio.to_thread(
            Upload, self.name, source, base, on_progress, hub_token, options, memory
        )
        with closing(self._transport.blocking()) as transport:
            return await asyncio.to_thread(transport.push, upload)

    async def pull(self, folder: str | os.PathLike[str], format: PullFormat = "peft") -> list[Path]:
        with closing(self._transport.blocking()) as transport:
            return await asyncio.to_thread(Model(transport, self.name).pull, folder, format)


_all_generations = each(Generation, "generations")


def _first_generation(reply: GenerateResponse) -> Generation:
    return parse(Generation, reply.generations[0])
