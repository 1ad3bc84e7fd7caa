"""What a server with devices needs from the service manager, container or cluster that starts it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Needs:
    """Such a server also shares the host's /dev/shm, where the users of a device keep their locks."""

    driver: str
    """The kernel module, which is also its character devices' name and their folder under /dev."""
    hugepages: int
    """How many of 1 GiB."""
    hugepages_at: str
    after: Sequence[str]
    """The systemd units that prepare the host."""
    claim: Mapping[str, object]
    """The `devices` of a Kubernetes ResourceClaim."""
    folders: Sequence[str]
    """What an install puts into the bundle besides venv/."""
