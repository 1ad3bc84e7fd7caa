"""Planning a start, and taking the chips and caches for one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import NoDevices
from ttbundle.runtime.targets.devices import cpus_near
from ttbundle.runtime.targets.interface import Claim, Launch, TargetPlan
from ttbundle.runtime.targets.tenstorrent import aliases, boards, chips, kernels, tensors
from ttbundle.runtime.targets.tenstorrent.caches import Pair
from ttbundle.runtime.targets.tenstorrent.environment import target_plan
from ttbundle.runtime.targets.tenstorrent.host import Device
from ttbundle.runtime.targets.tenstorrent.settings import Settings


def plan(launch: Launch) -> TargetPlan:
    """Return the plan of a start on the chips that it would get now."""
    caches = Pair(tensors.cache_of(launch), kernels.cache_of(launch))
    folders = (aliases.peek(launch, cache) for cache in caches)
    return target_plan(launch, likely_chips(launch.settings), caches, *folders)


@contextmanager
def claim(launch: Launch, waiting: Callable[[str], None]) -> Iterator[Claim]:
    """Lock the chips, then the tensors, the kernels and their folders of links."""
    settings: Settings = launch.settings
    host = settings.host
    with ExitStack() as locks:
        chosen = locks.enter_context(lock_chips(settings, launch.wait, waiting))
        # The key comes after the wait, during which someone may have edited the installed code.
        cache = tensors.cache_of(launch, remember=True)
        converted = locks.enter_context(tensors.use(cache, launch, tensors.card_of(chosen), waiting))
        caches = Pair(cache, locks.enter_context(kernels.use(launch)))
        folders = [locks.enter_context(aliases.reserve(launch, each)) for each in caches]

        def confirm(pids: Collection[int]) -> None:
            if not settings.mock:
                boards.confirm(host, chosen, pids)
            converted.booted()

        yield Claim(
            plan=target_plan(launch, chosen, caches, *folders),
            chips=[f"mock {device.number}" if settings.mock else device.address for device in chosen],
            cpus=() if settings.mock else cpus_near(map(host.pci_dir, chosen)),
            confirm=confirm,
            recover=converted.recover,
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


def likely_chips(settings: Settings) -> list[Device]:
    """Return the chips that a start would get, or none on a host with no cards for the mesh."""
    if settings.mock:
        return _mock_chips(settings)
    devices = settings.host.devices()
    fitting = [device for device in devices if device.arch == settings.arch]
    if chips.choose(settings.mesh, fitting) is None:
        return []
    candidates = chips.candidates(settings, devices)
    with suppress(NoDevices):
        return boards.pick(settings.host, settings.mesh, candidates)
    return chips.choose(settings.mesh, candidates) or []
