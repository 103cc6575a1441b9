"""Commands that need the server's packages. They import those only when run."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from lorafleet.errors import ConfigurationError

if TYPE_CHECKING:
    from lorafleet_cluster.config import FleetConfig

DataDir = Annotated[
    Path | None, Option(help="The fleet's data folder.", show_default="~/.local/share/lorafleet")
]
Config = Annotated[Path | None, Option(help="A YAML file. Flags override it.")]


def serve(
    model: Annotated[
        str | None,
        Option(
            help="The base model's hub id or folder.",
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
    from lorafleet_cluster import remote
    from lorafleet_cluster.config import load
    from lorafleet_cluster.local import fleet
    from lorafleet_deployments.hardware import local_hardware_for

    pool_flags = {"engine": engine, "replicas": replicas, "slots": slots, "dtype": dtype}
    if engine and not config:
        pool_flags["hardware"] = local_hardware_for(engine)
    if bool(tls_cert) != bool(tls_key):
        raise ConfigurationError("Give --tls-cert and --tls-key together.")
    tls = {"cert_file": tls_cert, "key_file": tls_key} if tls_cert else None
    fleet_flags = {"data_dir": data_dir, "grpc_port": grpc_port, "http_port": http_port, "tls": tls}
    settings = load(config, model, pool_flags, fleet_flags, host)
    if ray_address:
        remote.run(settings, ray_address, typer.echo)
    else:
        fleet.run(settings, typer.echo)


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
    from lorafleet_cluster import upkeep

    upkeep.back_up(_settings(config, data_dir), destination, typer.echo, keep)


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
    from lorafleet_cluster import upkeep

    upkeep.restore(_settings(config, data_dir), source, typer.echo, old_store, rehearsal, undelete)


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
    from lorafleet_cluster import upkeep

    upkeep.check_blobs(_settings(config, data_dir), resume, delete_unnamed, typer.echo)


def _settings(config: Path | None, data_dir: Path | None) -> "FleetConfig":
    from lorafleet_cluster.config import load

    return load(config, None, {}, {"data_dir": data_dir})
