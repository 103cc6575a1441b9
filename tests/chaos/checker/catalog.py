"""Acknowledged writes stay, and calls follow them in time."""

from tests.chaos.checker.answers import agrees, references_for
from tests.chaos.checker.bounds import AFTERMATH_S, FOLLOW_S
from tests.chaos.checker.versions import possible_targets, possibly_latest, weights_of


def allowed_weights(history, operation):
    """Without Redis, a gateway goes by what was so when it was cut off."""
    start = operation.began - FOLLOW_S
    for outage in history.faults_of("redis"):
        if operation.overlaps(outage.began, outage.ended + AFTERMATH_S):
            start = min(start, outage.began - FOLLOW_S)
    return possible_targets(history, operation.tenant, operation.name, start, operation.ended)


def stale_versions(history):
    for call in history.calls:
        answered = {r.weights for r in references_for(history, call) if agrees(call, r)}
        if call.number and answered and not answered & allowed_weights(history, call):
            yield f"the name did not point at that version then: {call}"


def lost_writes(history):
    for audit in history.audits:
        names = {(write.tenant, write.name) for write in history.writes}
        for tenant, name in sorted(names | {tuple(row[:2]) for row in audit.versions}):
            for problem in _differences(history, audit, tenant, name):
                yield f"at {audit.time:.1f}, {tenant}'s {name} {problem}"
        for digest in audit.damaged_blobs:
            yield f"at {audit.time:.1f}, the blob {digest} was missing or damaged"


def _differences(history, audit, tenant, name):
    stored = [row[2:] for row in audit.versions if row[:2] == [tenant, name]]
    writes = [write for write in history.writes_to(tenant, name) if write.verb != "promote"]

    def last_words(pushes):
        deletes = [write for write in writes if write.verb == "delete"]
        latest = possibly_latest(history, pushes + deletes, audit.time, audit.time)
        return {write is not None and write.verb != "delete" for write in latest}

    acknowledged = {(write.number, write.digest) for write in writes if write.digest}
    found = {(number, digest) for number, digest, _ in stored}
    for version in sorted(acknowledged | found):
        pushes = [write for write in writes if (write.number, write.digest) == version]
        weights = weights_of(history, tenant, name, *version)
        pushes += [w for w in writes if w.error and w.verb != "delete" and w.weights in weights]
        if (version in found) not in last_words(pushes):
            yield f"{'has' if version in found else 'lacks'} the version {version}"

    current = next((row[:2] for row in stored if row[2]), None)
    weights = weights_of(history, tenant, name, *current) if current else {None}
    if not weights & possible_targets(history, tenant, name, audit.time, audit.time):
        yield f"points at {current}"
