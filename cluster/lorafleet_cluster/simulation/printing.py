"""A study's findings, for a terminal."""

from collections.abc import Sequence
from statistics import fmean

from lorafleet.cli.terminal import say, say_table
from lorafleet_cluster.simulation.study import Study, Trial
from lorafleet_store.placement import Tier


def introduce(study: Study, hardware: str) -> None:
    target, requests = study.target, study.requests
    prompt = fmean(request.prompt_tokens for request in requests)
    output = fmean(request.output_tokens for request in requests)
    say(f"Simulated, not measured. Hardware: {hardware}.")
    say(f"{len(requests):,} requests, of {prompt:,.0f} tokens in and {output:,.0f} out on average.")
    say(
        f"Target: {target.share:.0%} get a first token within {target.first_token_s:g} s, "
        f"and each later one within {target.per_token_s:g} s.\n"
    )


def show_sizes(trials: Sequence[Trial]) -> None:
    rows = [
        (
            trial.slots,
            f"{size.time_s // 60:.0f}:{size.time_s % 60:02.0f}",
            size.running,
            size.starting,
        )
        for trial in trials
        for size in trial.sizes
    ]
    say_table(("SLOTS", "TIME", "RUNNING", "STARTING"), rows)
    say()


def show_results(trials: Sequence[Trial]) -> None:
    headings = ("SLOTS", "REPLICAS", "TARGET", "ON TIME", "FIRST P50", "FIRST P99", "LATER P99")
    say_table((*headings, "TOKENS/S", "LOADS"), map(_row, trials))
    say("\nLOADS: into a slot / into memory / onto disk, for each 1,000 requests.")


def _row(trial: Trial) -> Sequence[object]:
    results = trial.results
    loads = (results.loads[tier] / len(results.calls) for tier in (Tier.SLOT, Tier.HOST, Tier.DISK))
    sizes = sorted({size.running for size in trial.sizes})
    return (
        trial.slots,
        f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else sizes[0],
        "met" if results.meets_target else "missed",
        f"{results.on_time:.1%}",
        f"{results.first_token_s(50):.2f} s",
        f"{results.first_token_s(99):.2f} s",
        f"{results.per_token_s(99):.3f} s",
        f"{results.output_tokens_per_s:,.0f}",
        " / ".join(f"{1000 * share:.0f}" for share in loads),
    )
