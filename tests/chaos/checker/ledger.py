"""Between two audits, each row of the ledger grows by what was served in between."""

import math
from collections import Counter

from tests.chaos.checker.answers import references_for
from tests.chaos.checker.bounds import AFTERMATH_S, UNFLUSHED_S


def overbilling(history):
    for audit, calls, billed in _periods(history):
        most = Counter()
        for call in calls:
            # With no reply, it may have been billed to any version.
            numbers = [call.number] if call.number else {row[2] for row in billed}
            for number in numbers:
                most.update(_rows(call, number, *_most(history, call)))
        for row, excess in (billed - most).items():
            yield f"at {audit.time:.1f}, {row} had {excess} more than the {most[row]} served"


def underbilling(history):
    for audit, calls, billed in _periods(history):
        least = Counter()
        for call in calls:
            if call.token_ids and not _may_be_lost(history, call):
                prompt_tokens, _ = _most(history, call)
                least.update(_rows(call, call.number, prompt_tokens, len(call.token_ids)))
        for row, lack in (least - billed).items():
            yield f"at {audit.time:.1f}, {row} had {lack} fewer than the {least[row]} delivered"


def _periods(history):
    since, before = -math.inf, Counter()
    for audit in history.audits:
        total = Counter({tuple(row): amount for *row, amount in audit.ledger})
        billed = total.copy()
        billed.subtract(before)
        yield audit, [call for call in history.calls if since < call.began <= audit.time], billed
        since, before = audit.time, total


def _rows(call, number, prompt_tokens, output_tokens):
    counts = {"requests": int(prompt_tokens > 0), "prompt_tokens": prompt_tokens}
    counts["output_tokens"] = output_tokens
    return {(call.tenant, call.name, number, counter): n for counter, n in counts.items()}


def _most(history, call):
    """Tokens that were on their way to a caller who left, or from a gateway that died, count."""
    references = references_for(history, call)
    prompt_tokens = next(r.prompt_tokens for r in history.references if r.case == call.case)
    was_cut_off = call.is_cancelled or any(
        fault.kills_gateway(call.gateway) and call.overlaps(fault.began, fault.ended)
        for fault in history.faults
    )
    if was_cut_off and not call.finish_reason:
        return prompt_tokens, max((len(each.token_ids) for each in references), default=0)
    return prompt_tokens if call.token_ids else 0, len(call.token_ids)


def _may_be_lost(history, call):
    for kill in history.faults:
        if kill.kills_gateway(call.gateway):
            flushed = kill.began
            for outage in history.faults_of("redis"):
                if outage.began < kill.began < outage.ended + AFTERMATH_S:
                    flushed = outage.began
            if call.overlaps(flushed - UNFLUSHED_S, kill.ended):
                return True
    return False
