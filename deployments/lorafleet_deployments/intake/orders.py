"""What gateways ask of intake."""

from dataclasses import dataclass, field

from lorafleet_deployments.sharing.shares import Share
from lorafleet_store.capabilities import Capabilities
from lorafleet_store.records import Base, PushOptions
from lorafleet_store.reservations import Reservation


@dataclass(frozen=True)
class Destination:
    """Whom and what a new version is for."""

    share: Share
    base: Base
    pools: dict[str, Capabilities]  # the base's, by name
    base_names: tuple[str, ...]  # its source, and then the hub names that it is known by
    options: PushOptions
    reservation: Reservation | None = None  # the gateway's, if the tenant has a quota

    @property
    def tenant(self) -> str:
        return self.share.tenant


@dataclass(frozen=True)
class Uploaded:
    """Files that wait in the blob store, held by the gateway. Intake deletes them."""

    area: str
    files: dict[str, str]  # checked path -> digest


@dataclass(frozen=True)
class Remote:
    uri: str
    allowed: tuple[str, ...]  # the tenant's prefixes in buckets
    hub_token: str | None = field(repr=False)
