"""Planning a start, and taking the chips and caches for one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import NoDevices
from ttbundle.runtime.targets.interface import Claim, Launch, TargetPlan
from ttbundle.runtime.targets.tenstorrent import aliases, boards, caches, chips, placement
from ttbundle.runtime.targets.tenstorrent.cache_key import cache_key
from ttbundle.runtime.targets.tenstorrent.environment import describe
from ttbundle.runtime.targets.tenstorrent.host import Device, Host
from ttbundle.runtime.targets.tenstorrent.settings import Settings, settle


def plan(launch: Launch) -> TargetPlan:
    settings = settle(launch)
    chosen = _mock_chips(settings) if launch.mock_mesh else _likely_chips(Host.of(launch), settings)
    cache = caches.Cache(caches.base_of(launch) / cache_key(launch, settings))
    return describe(launch, settings, chosen, cache, aliases.peek(launch, cache))


@contextmanager
def claim(launch: Launch, waiting: Callable[[str], None]) -> Iterator[Claim]:
    settings, host = settle(launch), Host.of(launch)
    cache = caches.Cache(caches.base_of(launch) / cache_key(launch, settings, remember=True))
    about = f"{launch.bundle.plan.name}, profile {launch.profile.name}, {settings.mesh.name}"
    with ExitStack() as held:
        chosen = held.enter_context(hold_chips(launch, settings, waiting))
        booted = held.enter_context(caches.use(cache, launch, about, waiting))
        alias = held.enter_context(aliases.hold(launch, cache))

        def confirm(pids: Collection[int]) -> None:
            if not launch.mock_mesh:
                boards.confirm(host, chosen, pids)
            booted()

        yield Claim(
            plan=describe(launch, settings, chosen, cache, alias),
            chips=[f"mock {device.number}" if launch.mock_mesh else device.address for device in chosen],
            cpus=() if launch.mock_mesh else _cpus(host, chosen),
            confirm=confirm,
        )


@contextmanager
def hold_chips(launch: Launch, settings: Settings, waiting: Callable[[str], None]) -> Iterator[list[Device]]:
    if launch.mock_mesh:
        yield _mock_chips(settings)
        return
    host = Host.of(launch)
    if not (devices := host.devices()):
        raise placement.no_cards(host)
    with boards.hold(
        host, settings.mesh, placement.candidates(settings, devices), launch.wait, waiting
    ) as chosen:
        if any(host.openers(device) is None for device in chosen):
            say("This driver does not list who has a chip open, so that goes unchecked. Update tt-kmd.")
        yield chosen


def _cpus(host: Host, chosen: list[Device]) -> set[int]:
    near = [host.cpus_near(device) for device in chosen]
    return set().union(*near) if all(near) else set()


def _mock_chips(settings: Settings) -> list[Device]:
    from ttbundle.runtime.targets.tenstorrent import mock

    return chips.choose(settings.mesh, placement.candidates(settings, mock.devices(settings.arch))) or []


def _likely_chips(host: Host, settings: Settings) -> list[Device]:
    """Nothing where this host has no cards for the mesh, as a plan is often printed for another."""
    devices = host.devices()
    fitting = [device for device in devices if device.arch == settings.arch]
    if chips.choose(settings.mesh, fitting) is None:
        return []
    candidates = placement.candidates(settings, devices)
    with suppress(NoDevices):
        return boards.pick(host, settings.mesh, candidates)
    return chips.choose(settings.mesh, candidates) or []
