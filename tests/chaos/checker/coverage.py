"""A run in which the faults hit nothing proves nothing."""

from tests.chaos.checker.bounds import FOLLOW_S

LEAST_SERVED = 10  # in each outage


def vacuity(history):
    if not (history.faults and history.audits):
        yield "the run has no fault, or no audit"
    for fault in history.faults:
        for gap in _gaps(history, fault):
            yield f"{gap}: {fault}"
    resumed = {call.case for call in history.calls if call.replicas[1:] and call.finish_reason}
    if history.faults_of("replica"):
        for case in sorted({reference.case for reference in history.references} - resumed):
            yield f"no stream of the case {case} was resumed"


def served_during(history, outage):
    """Begun so late that no gateway's memory of the last second can have served them."""
    start, end = outage.began + FOLLOW_S, outage.ended
    return [c for c in history.calls if c.finish_reason and start < c.began and c.ended < end]


def gaps_in_outage(history, outage):
    gaps = []
    if len(served_during(history, outage)) < LEAST_SERVED:
        gaps.append("too few calls were served during it")
    if not any(w.error and outage.began < w.ended < outage.ended for w in history.writes):
        gaps.append("no write was refused during it")
    return gaps


def _gaps(history, fault):
    streams = [call for call in history.calls if call.is_streamed and call.token_ids]
    hit = [call for call in streams if call.overlaps(fault.began, fault.began)]
    if not hit:
        yield "no stream was in flight"
    if fault.target == "replica":
        if not any(fault.victim in call.replicas[:-1] and call.finish_reason for call in hit):
            yield "no stream went on elsewhere"
    elif fault.target == "gateway":
        if not any(call.gateway == fault.victim and call.error for call in hit):
            yield "no stream was cut off"
    elif fault.target == "redis":
        yield from gaps_in_outage(history, fault)
