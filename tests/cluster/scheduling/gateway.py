"""A scheduler with hand-written reports, and a record of where it sent each job."""

from lorafleet_cluster.scheduling.scheduler import GatewayScheduler
from lorafleet_cluster.scheduling.view import PoolView, ScheduledRequest
from lorafleet_store.fleet.load import ReplicaLimits
from lorafleet_store.fleet.placement import ReplicaReport, ReplicaStats, Tier

LIMITS = ReplicaLimits(slots=8, requests=64, kv_tokens=100_000)


def report(tiers=None, limits=LIMITS, **status):
    tiers = {digest: Tier(tier) for digest, tier in (tiers or {}).items()}
    return ReplicaReport(ReplicaStats(limits, **status), tiers)


def job(digest="a", prompt_tokens=100, tenant="acme", pools=("pool",), size_bytes=50 << 20, **more):
    return ScheduledRequest(
        digest, prompt_tokens, tenant=tenant, pools=pools, size_bytes=size_bytes, **more
    )


class Gateway(GatewayScheduler):
    def __init__(self, reports, name="gateway", pools=None):
        """`reports` are by replica, or by pool and then by replica if `pools` are given."""
        self.sent = {}
        super().__init__(name, pools or [PoolView("pool", 16)], self._note)
        self.observe(reports if pools else {"pool": reports})

    def _note(self, job, replica):
        self.sent[job] = replica.id

    def run(self, job):
        """Submit it, and give it its first token if it was sent."""
        self.submit(job)
        if job in self.sent:
            self.advance(job, 1)
        return self.sent.get(job)

    def serve(self, job):
        replica = self.run(job)
        self.finish(job)
        return replica
