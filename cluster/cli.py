"""Commands that need the server's packages. They import those only when run."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from lorafleet.errors import ConfigurationError


def serve(
    model: Annotated[
        str | None,
        Option(help="The base model's hub id or folder.", show_default="SmolLM2-135M-Instruct"),
    ] = None,
    engine: Annotated[str | None, Option(help="builtin or vllm.", show_default="builtin")] = None,
    replicas: Annotated[int | None, Option(help="Copies of the model.", show_default="1")] = None,
    slots: Annotated[
        int | None,
        Option(help="The most distinct adapters in one replica's batch.", show_default="by memory"),
    ] = None,
    dtype: Annotated[
        str | None, Option(help="The arithmetic's precision.", show_default="float32 on a CPU")
    ] = None,
    data_dir: Annotated[
        Path | None,
        Option(help="Where adapters are kept.", show_default="~/.local/share/lorafleet"),
    ] = None,
    grpc_port: Annotated[int | None, Option(show_default="50051")] = None,
    http_port: Annotated[int | None, Option(show_default="8080")] = None,
    tls_cert: Annotated[Path | None, Option(help="A PEM certificate, for both ports.")] = None,
    tls_key: Annotated[Path | None, Option(help="Its private key.")] = None,
    config: Annotated[Path | None, Option(help="A YAML file. Flags override it.")] = None,
    ray_address: Annotated[
        str | None, Option(help="Deploy on this running Ray cluster, and return.")
    ] = None,
) -> None:
    """Run a fleet on this machine until Ctrl-C, or deploy one on a Ray cluster."""
    from cluster import remote
    from cluster.config import load
    from cluster.local import fleet
    from deployments.hardware import local_hardware_for

    pool_flags = {"engine": engine, "replicas": replicas, "slots": slots, "dtype": dtype}
    if engine and not config:
        pool_flags["hardware"] = local_hardware_for(engine)
    if bool(tls_cert) != bool(tls_key):
        raise ConfigurationError("Give --tls-cert and --tls-key together.")
    tls = {"cert_file": tls_cert, "key_file": tls_key} if tls_cert else None
    fleet_flags = {"data_dir": data_dir, "grpc_port": grpc_port, "http_port": http_port, "tls": tls}
    settings = load(config, model, pool_flags, fleet_flags)
    if ray_address:
        remote.run(settings, ray_address, typer.echo)
    else:
        fleet.run(settings, typer.echo)
