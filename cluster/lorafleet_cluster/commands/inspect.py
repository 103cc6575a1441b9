"""`lorafleet inspect`: reads an adapter with intake's own job, and describes it."""

import asyncio
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from rich.filesize import decimal

from lorafleet._files import local_files, remote_uri
from lorafleet.adapter_files import ADAPTER_CONFIG, MODEL_CONFIG
from lorafleet.errors import ConfigurationError, InvalidRequestError, NotFoundError
from lorafleet.types import Acceptable
from lorafleet_deployments.config import resolve_model
from lorafleet_deployments.engines.registry import ENGINES
from lorafleet_deployments.intake import jobs, sources
from lorafleet_deployments.intake.jobs import ConvertJob, DownloadJob, JobResult
from lorafleet_deployments.models.config import read_config
from lorafleet_deployments.models.describe import describe_base
from lorafleet_deployments.models.files import locate_model
from lorafleet_deployments.models.gguf.source import linked_files
from lorafleet_store.fleet.capabilities import lora_on_setting
from lorafleet_store.records import Base, Content, PushOptions

BASE_CAVEAT = ", if it runs the base with LoRA"


async def report(
    source: str, base_model: str | None, hub_token: str | None, accept: Sequence[Acceptable] = ()
) -> list[str]:
    """Convert an adapter as a push would, and return the lines that describe it."""
    with tempfile.TemporaryDirectory(prefix="lorafleet-inspect-") as scratch:
        files, tokenizer = Path(scratch, "files"), Path(scratch, "tokenizer")
        await _collect_files(source, hub_token, files)
        model = base_model or _base_from_config(files)

        async def with_weights() -> Path:
            return (await asyncio.to_thread(locate_model, model))[0]

        try:
            folder, commit = await asyncio.to_thread(locate_model, model, with_weights=False)
        except ConfigurationError as error:  # a trainer may have known it by a path of its own
            raise NotFoundError(f"{error} Say where it is with --base.") from None
        base, tokenizer_json = describe_base(model, folder, commit, fingerprint="")
        await asyncio.to_thread(tokenizer.write_bytes, tokenizer_json)
        job = ConvertJob(
            tenant="",
            base=base,
            folder=files,
            tokenizer=tokenizer,
            adapter=Path(scratch, "canonical"),
            base_config=folder / MODEL_CONFIG,
            base_names=(resolve_model(model)[0],),
            options=PushOptions(accept=tuple(accept)),
        )
        result = await jobs.run_job(job, with_weights)
    return [f"{heading:<9} {text}" for heading, text in _findings(result, base, folder)]


async def _collect_files(source: str, hub_token: str | None, folder: Path) -> None:
    """Download the source into `folder`, or link to its files if they are local."""
    await asyncio.to_thread(folder.mkdir)
    if source.startswith(sources.BUCKET_SCHEMES):  # with the caller's own credentials
        await sources.download_from_bucket(sources.BucketUri.parse(source), {}, folder)
    elif remote_uri(source):
        await jobs.run_job(DownloadJob(uri=source, token=hub_token, folder=folder))
    else:
        for name, file in local_files(source).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(file.resolve())


def _base_from_config(files: Path) -> str:
    for config in files.rglob(ADAPTER_CONFIG):
        with suppress(ValueError):  # intake says what is wrong with it, given a base
            match json.loads(config.read_bytes()):
                case {"base_model_name_or_path": str(model)} if model:
                    return model
    raise InvalidRequestError("Found no base model's name beside the adapter. Give --base.")


def _findings(result: JobResult, base: Base, base_folder: Path) -> Iterator[tuple[str, str]]:
    """Yield the report's lines, each as a heading and a text."""
    content = result.content
    assert content
    yield "Format", result.format
    yield "Base", base.id
    if result.other_base:
        yield "Accepted", f"It was trained on another base: {result.other_base}"
    yield "Files", ", ".join(result.files)
    yield "Size", f"{decimal(content.size_bytes)} as stored, at rank {content.rank}"
    yield from (("Module", line) for line in _describe_modules(result.modules))
    yield "Needs", ", ".join(sorted(content.features)) or "plain LoRA"
    yield "Text", _describe_text(content, base)
    yield from (("Warning", warning) for warning in result.warnings)
    config = read_config(base_folder)
    for name, engine in ENGINES.items():
        if linked_files(base_folder) and not engine.reads_gguf:
            yield "Engine", f"{name} cannot serve it. It does not serve GGUF files as bases."
        elif reason := engine.why_not(content, config):
            yield "Engine", f"{name} cannot serve it. {reason}"
        else:
            needs_setting = content.features - engine.features
            setting = f" with {lora_on_setting(needs_setting)}" if needs_setting else ""
            caveat = "" if engine.check_base else BASE_CAVEAT
            yield "Engine", f"{name} can serve it{setting}{caveat}"


def _describe_modules(ranks: dict[str, int]) -> Iterator[str]:
    """Yield a line for each kind of module, across all the layers that have it."""
    by_pattern = defaultdict(list)
    for module, rank in ranks.items():
        by_pattern[re.sub(r"\b\d+\b", "*", module)].append(rank)
    for pattern, found in sorted(by_pattern.items()):
        listed = ", ".join(str(rank) for rank in sorted(set(found)) if rank)
        layers = f" in {len(found)} layer{'s' * (len(found) > 1)}" if "*" in pattern else ""
        yield f"{pattern}{layers}: " + (f"rank {listed}" if listed else "saved values")


def _describe_text(content: Content, base: Base) -> str:
    """Say which parts of the text format differ from the base's."""
    own = content.text or base.text
    parts = {
        "tokenizer": own.tokenizer != base.text.tokenizer,
        "chat template": own.chat_template != base.text.chat_template,
        "special tokens": not own.special_tokens.items() <= base.text.special_tokens.items(),
        "stop tokens": own.stop_token_ids != base.text.stop_token_ids,
        "sampling defaults": bool(content.text and content.text.sampling),
        "template variables": bool(own.template_variables),
        "system prompt": bool(own.system_prompt),
    }
    differing = ", ".join(part for part, differs in parts.items() if differs)
    return f"its own {differing}" if differing else "the base's tokenizer, template and stop tokens"
