"""The server's `lorafleet` commands, which pyproject.toml registers as entry points.

Each imports its implementation only when it runs, so that `--help` stays fast.
"""

import asyncio
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, BadParameter, Exit, Option

from lorafleet.cli.output import AsJson, echo
from lorafleet.cli.push import Accept
from lorafleet.client import Client
from lorafleet.errors import ConfigurationError

if TYPE_CHECKING:
    from lorafleet_cluster.config import FleetConfig


DataDir = Annotated[
    Path | None, Option(help="The fleet's data folder.", show_default="~/.local/share/lorafleet")
]
Config = Annotated[Path | None, Option(help="A YAML file. Flags override it.")]

NUMBERS = "N,N..."  # the metavar of a flag that takes a list


def serve(
    model: Annotated[
        str | None,
        Option(
            help="The base model's hub id, folder or GGUF file.",
            show_default="HuggingFaceTB/SmolLM2-135M-Instruct",
        ),
    ] = None,
    engine: Annotated[str | None, Option(help="builtin or vllm.", show_default="builtin")] = None,
    replicas: Annotated[int | None, Option(help="Copies of the model.", show_default="1")] = None,
    slots: Annotated[
        int | None,
        Option(help="The most distinct adapters in one replica's batch.", show_default="what fits"),
    ] = None,
    dtype: Annotated[
        str | None, Option(help="The arithmetic's precision.", show_default="float32 on a CPU")
    ] = None,
    quantization: Annotated[
        str | None,
        Option(help="int8 or int4: faster and smaller, but approximate.", show_default="none"),
    ] = None,
    speculative_tokens: Annotated[
        int | None,
        Option(
            help="The most tokens that prompt lookup drafts at once. 0 turns it off.",
            show_default="16 for the built-in engine on a CPU",
        ),
    ] = None,
    data_dir: DataDir = None,
    host: Annotated[
        str | None,
        Option(help="Where to listen. 0.0.0.0 lets other machines in.", show_default="127.0.0.1"),
    ] = None,
    grpc_port: Annotated[int | None, Option(show_default="50051")] = None,
    http_port: Annotated[int | None, Option(show_default="8080")] = None,
    tls_cert: Annotated[Path | None, Option(help="A PEM certificate, for both ports.")] = None,
    tls_key: Annotated[Path | None, Option(help="Its private key.")] = None,
    config: Config = None,
    ray_address: Annotated[
        str | None, Option(help="Deploy on this running Ray cluster, and return.")
    ] = None,
) -> None:
    """Run a fleet on this machine until Ctrl-C, or deploy one on a Ray cluster."""
    from lorafleet_cluster.commands import deploy
    from lorafleet_cluster.config import load_config
    from lorafleet_cluster.local import fleet
    from lorafleet_deployments.hardware import local_hardware_for

    pool_flags = {"engine": engine, "replicas": replicas, "slots": slots, "dtype": dtype}
    pool_flags |= {"quantization": quantization, "speculative_tokens": speculative_tokens}
    if engine and not config:
        pool_flags["hardware"] = local_hardware_for(engine)
    if bool(tls_cert) != bool(tls_key):
        raise ConfigurationError("Give --tls-cert and --tls-key together.")
    tls = {"cert_file": tls_cert, "key_file": tls_key} if tls_cert else None
    fleet_flags = {"data_dir": data_dir, "grpc_port": grpc_port, "http_port": http_port, "tls": tls}
    settings = load_config(config, model, pool_flags, fleet_flags, host)
    if ray_address:
        deploy.run(settings, ray_address, typer.echo)
    else:
        fleet.run(settings, typer.echo)


def plan(
    config: Annotated[
        Path, Option(help="A fleet's YAML file, or the Helm chart's values.", show_default=False)
    ],
    device_memory: Annotated[
        list[str] | None,
        Option(
            metavar="[POOL=]SIZE",
            help="What each device has, in every pool or in one. May be repeated.",
            show_default="79GiB for a GPU, 94GiB for a Gaudi",
        ),
    ] = None,
    base: Annotated[
        list[str] | None,
        Option(
            metavar="ID=FOLDER",
            help="A folder with a base's config.json, or its GGUF file. May be repeated.",
            show_default="its `model`",
        ),
    ] = None,
    values: Annotated[
        bool, Option("--values", help="Print each pool's memory and disk as the chart's values.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Estimate each pool's memory and disk, with no device or weights. Exit 1 if one won't fit."""
    if values and as_json:
        raise BadParameter("Give either --values or --json.", param_hint="--values")
    from lorafleet_cluster.commands.plan import run

    raise Exit(0 if run(config, device_memory or [], base or [], values, as_json) else 1)


def backup(
    destination: Annotated[
        str,
        Argument(
            help="A folder, s3://bucket/prefix or gs://bucket/prefix. A file, such as "
            "fleet.jsonl, gets Redis's records alone."
        ),
    ],
    keep: Annotated[
        int | None,
        Option(min=1, help="Then delete all but this many of the newest.", show_default="all"),
    ] = None,
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Back up the whole fleet, copying only what is new. The fleet may be running."""
    from lorafleet_cluster.commands.backup import back_up

    back_up(_load_config(config, data_dir), destination, typer.echo, keep)


def restore(
    source: Annotated[str, Argument(help="What was given to `lorafleet backup`.")],
    old_store: Annotated[
        str | None,
        Option(
            help="The old fleet's blob store, which has the changes since the backup, or `none`.",
            show_default="where it was",
        ),
    ] = None,
    rehearsal: Annotated[
        bool,
        Option(
            "--rehearsal", help="Make a separate fleet, whose changes no later restore applies."
        ),
    ] = False,
    undelete: Annotated[
        bool,
        Option("--undelete", help="Bring back the adapters that were deleted since the backup."),
    ] = False,
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Restore a backup into a new data folder or an empty Redis. Nothing revoked comes back."""
    from lorafleet_cluster.commands.backup import restore as restore_fleet

    restore_fleet(
        _load_config(config, data_dir), source, typer.echo, old_store, rehearsal, undelete
    )


def blobs(
    resume: Annotated[
        bool, Option("--resume", help="End a pause in deleting: this catalog owns the blob store.")
    ] = False,
    delete_unnamed: Annotated[
        bool, Option("--delete-unnamed", help="Delete every blob that this catalog does not name.")
    ] = False,
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Compare the blob store with the catalog, and say whether deleting is paused."""
    from lorafleet_cluster.commands.backup import check_blobs

    check_blobs(_load_config(config, data_dir), resume, delete_unnamed, typer.echo)


def inspect(
    source: Annotated[str, Argument(help="Anything that `lorafleet push` takes.")],
    base: Annotated[
        str | None,
        Option(
            help="The base model's hub id, folder or GGUF file.",
            show_default="the one that it names",
        ),
    ] = None,
    hub_token: Annotated[
        str | None, Option(envvar="LORAFLEET_HUB_TOKEN", help="For a private hf:// repository.")
    ] = None,
    accept: Accept = None,
) -> None:
    """Explain an adapter as a push would read it, without a fleet."""
    from lorafleet_cluster.commands.inspect import report

    for line in asyncio.run(report(source, base, hub_token, [accept] if accept else [])):
        echo(line)


def verify(
    name: Annotated[str, Argument(help="An adapter, or NAME@VERSION.")],
    base: Annotated[
        str | None,
        Option(help="The base model's hub id, folder or GGUF file.", show_default="its id"),
    ] = None,
    prompt: Annotated[
        list[str] | None, Option(help="Text to continue. May be repeated.", show_default="a few")
    ] = None,
    files: Annotated[
        Path | None,
        Option(
            help="The trainer's folder, to read its tokenizer, template and settings from.",
            show_default="those that the fleet stored",
            exists=True,
            file_okay=False,
        ),
    ] = None,
    system: Annotated[
        str | None,
        Option(
            help="The system prompt that it should have. '' if its push dropped the files' own.",
            show_default="the version's, or else the files'",
        ),
    ] = None,
) -> None:
    """Compare the fleet's answers with those of PEFT and transformers. Exit 1 if they differ."""
    from lorafleet_cluster.commands.verify import PROMPTS
    from lorafleet_cluster.commands.verify import verify as verify_adapter

    with Client(timeout=None) as client:
        verdict = verify_adapter(client, name, base, prompt or PROMPTS, files, system)
    echo(str(verdict))
    raise Exit(0 if verdict.is_exact else 1)


def bench(
    adapters: Annotated[
        list[str] | None, Argument(help="Adapters of one base.", show_default="all of yours")
    ] = None,
    base: Annotated[str | None, Option(help="The base model, if the fleet has several.")] = None,
    workload: Annotated[
        list[str] | None,
        Option(
            help="distinct, identical, base, single, uniform, skewed, long or sweep. Repeatable.",
            show_default="all but the sweep that you have enough adapters for",
        ),
    ] = None,
    runs: Annotated[int, Option(min=1, help="Of each workload.")] = 3,
    url: Annotated[
        str | None,
        Option(help="The fleet's HTTP API.", show_default="port 8080, if gRPC is on 50051"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure a fleet's throughput and latency with your adapters. The requests count as usage."""
    from lorafleet_cluster.commands.bench import run

    run(url, base, adapters or [], workload or [], runs, as_json)


def simulate(
    rate: Annotated[
        str, Option(metavar=NUMBERS, help="Requests a second. Several follow one another.")
    ],
    minutes: Annotated[float, Option(help="How long each rate lasts.")] = 3,
    adapters: Annotated[int, Option(min=1, max=1_000_000, help="How many are in use.")] = 2000,
    skew: Annotated[float, Option(help="Zipf's exponent. 0: all are used alike.")] = 1,
    ranks: Annotated[str, Option(metavar=NUMBERS, help="Each equally likely.")] = "8,16,32,64",
    trace: Annotated[
        Path | None, Option(help="A CSV file of request lengths.", show_default="made up")
    ] = None,
    hardware: Annotated[
        Path | None,
        Option(help="A YAML or JSON file of step and load times.", show_default="8B on one GPU"),
    ] = None,
    slots: Annotated[str, Option(metavar=NUMBERS, help="The slot counts to try.")] = "32",
    replicas: Annotated[
        int | None,
        Option(min=0, max=1024, help="How many, or to start with.", show_default="the fewest"),
    ] = None,
    autoscale: Annotated[bool, Option("--autoscale", help="Show the pool's size in time.")] = False,
    first_token: Annotated[float, Option(help="The target for the first token, in s.")] = 1,
    per_token: Annotated[float, Option(help="The target for each later token, in s.")] = 0.05,
) -> None:
    """Estimate how many replicas and slots a workload needs, without running a model."""
    rates = _parse_numbers("--rate", rate)
    if not any(rates):
        raise BadParameter("Give at least one rate above 0.", param_hint="--rate")
    if not 0 <= skew <= 10:
        raise BadParameter("Give a number from 0 to 10.", param_hint="--skew")
    times = {"--minutes": minutes, "--first-token": first_token, "--per-token": per_token}
    for flag, value in times.items():
        if not 0 < value <= 1440:
            raise BadParameter("Give a number above 0, and at most 1440.", param_hint=flag)
    if replicas == 0 and not autoscale:
        raise BadParameter("Give at least 1, or add --autoscale.", param_hint="--replicas")
    slot_counts, adapter_ranks = _parse_counts("--slots", slots), _parse_counts("--ranks", ranks)

    from lorafleet_cluster.commands.simulate import CapacityStudy, report
    from lorafleet_cluster.simulator.fleet import LatencyTarget
    from lorafleet_cluster.simulator.hardware import HardwareModel, read_hardware
    from lorafleet_cluster.simulator.workload import SyntheticWorkload, read_lengths

    lengths = read_lengths(trace) if trace else ()
    study = CapacityStudy(
        read_hardware(hardware) if hardware else HardwareModel(),
        SyntheticWorkload(adapters, skew, ranks=adapter_ranks, lengths=lengths),
        rates,
        60 * minutes,
        LatencyTarget(first_token, per_token),
    )
    source = str(hardware or "assumed figures for an 8B model on one 80 GB GPU")
    report(study, source, slot_counts, replicas, autoscale)


def _load_config(config: Path | None, data_dir: Path | None) -> "FleetConfig":
    from lorafleet_cluster.config import load_config

    return load_config(config, None, {}, {"data_dir": data_dir})


def _parse_numbers(flag: str, text: str) -> list[float]:
    # A part such as 000 is most likely the rest of 1,000.
    parts = [part.strip() for part in text.split(",")]
    try:
        numbers = [float(part) for part in parts if not part.startswith("00")]
    except ValueError:
        numbers = []
    if len(numbers) < len(parts) or not all(0 <= number < math.inf for number in numbers):
        raise BadParameter(
            f"{text!r} is not a list of numbers of 0 or more. Write it as 1000 or as 16,32.",
            param_hint=flag,
        )
    return numbers


def _parse_counts(flag: str, text: str) -> list[int]:
    numbers = _parse_numbers(flag, text)
    if not all(number >= 1 and number.is_integer() for number in numbers):
        raise BadParameter("Give whole numbers of 1 or more.", param_hint=flag)
    return [int(number) for number in numbers]
