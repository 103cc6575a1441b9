"""`lorafleet simulate`. It imports the simulator only when run."""

import math
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

NUMBERS = "N,N..."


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
    rates = _numbers("--rate", rate)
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
    slot_counts, adapter_ranks = _counts("--slots", slots), _counts("--ranks", ranks)

    from lorafleet_cluster.simulation import printing
    from lorafleet_cluster.simulation.hardware import Hardware, read_hardware
    from lorafleet_cluster.simulation.results import Target
    from lorafleet_cluster.simulation.study import Study
    from lorafleet_cluster.simulation.trace import read_lengths
    from lorafleet_cluster.simulation.workload import Workload

    lengths = read_lengths(trace) if trace else ()
    study = Study(
        read_hardware(hardware) if hardware else Hardware(),
        Workload(adapters, skew, ranks=adapter_ranks, lengths=lengths),
        rates,
        60 * minutes,
        Target(first_token, per_token),
    )
    printing.introduce(study, str(hardware or "assumed figures for an 8B model on one 80 GB GPU"))
    if autoscale:
        trials = [
            study.autoscaled(count, 1 if replicas is None else replicas) for count in slot_counts
        ]
        printing.show_sizes(trials)
    elif replicas:
        trials = [study.fixed(count, replicas) for count in slot_counts]
    else:
        trials = [study.fewest(count) for count in slot_counts]
    printing.show_results(trials)


def _numbers(flag: str, text: str) -> list[float]:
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


def _counts(flag: str, text: str) -> list[int]:
    numbers = _numbers(flag, text)
    if not all(number >= 1 and number.is_integer() for number in numbers):
        raise BadParameter("Give whole numbers of 1 or more.", param_hint=flag)
    return [int(number) for number in numbers]
