"""Planning a start, and taking the chips and caches for one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import NoDevices
from ttbundle.runtime.targets.devices import cpus_near
from ttbundle.runtime.targets.interface import Claim, Launch, TargetPlan
from ttbundle.runtime.targets.tenstorrent import aliases, boards, caches, chips
from ttbundle.runtime.targets.tenstorrent.environment import target_plan
from ttbundle.runtime.targets.tenstorrent.host import Device
from ttbundle.runtime.targets.tenstorrent.settings import Settings


def plan(launch: Launch) -> TargetPlan:
    """Return the plan of a start on the chips that it would get now."""
    settings: Settings = launch.settings
    chosen = _mock_chips(settings) if settings.mock else _likely_chips(settings)
    cache = caches.cache_of(launch)
    return target_plan(launch, chosen, cache, aliases.peek(launch, cache))


@contextmanager
def claim(launch: Launch, waiting: Callable[[str], None]) -> Iterator[Claim]:
    """Lock the chips, then the cache, then the folder of links."""
    settings: Settings = launch.settings
    host = settings.host
    cache = caches.cache_of(launch, remember=True)
    about = f"{launch.bundle.plan.name}, profile {launch.profile.name}, {settings.mesh.name}"
    with ExitStack() as locks:
        chosen = locks.enter_context(lock_chips(settings, launch.wait, waiting))
        booted = locks.enter_context(caches.use(cache, launch, about, waiting))
        alias = locks.enter_context(aliases.reserve(launch, cache))

        def confirm(pids: Collection[int]) -> None:
            if not settings.mock:
                boards.confirm(host, chosen, pids)
            booted()

        yield Claim(
            plan=target_plan(launch, chosen, cache, alias),
            chips=[f"mock {device.number}" if settings.mock else device.address for device in chosen],
            cpus=() if settings.mock else cpus_near(map(host.pci_dir, chosen)),
            confirm=confirm,
        )


@contextmanager
def lock_chips(settings: Settings, wait: float, waiting: Callable[[str], None]) -> Iterator[list[Device]]:
    """Lock free chips for the mesh. A mock's need no lock."""
    if settings.mock:
        yield _mock_chips(settings)
        return
    host = settings.host
    if not (devices := host.devices()):
        raise chips.no_cards(host)
    with boards.lock(host, settings.mesh, chips.candidates(settings, devices), wait, waiting) as chosen:
        if any(host.openers(device) is None for device in chosen):
            say("This driver does not list who has a chip open, so that goes unchecked. Update tt-kmd.")
        yield chosen


def _mock_chips(settings: Settings) -> list[Device]:
    from ttbundle.runtime.targets.tenstorrent import mock

    return chips.choose(settings.mesh, chips.candidates(settings, mock.devices(settings.arch))) or []


def _likely_chips(settings: Settings) -> list[Device]:
    """Return the chips that a start would get, or none on a host with no cards for the mesh."""
    devices = settings.host.devices()
    fitting = [device for device in devices if device.arch == settings.arch]
    if chips.choose(settings.mesh, fitting) is None:
        return []
    candidates = chips.candidates(settings, devices)
    with suppress(NoDevices):
        return boards.pick(settings.host, settings.mesh, candidates)
    return chips.choose(settings.mesh, candidates) or []
