"""Planning a start, and taking the chips and caches for one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import NoDevices
from ttbundle.runtime.targets.devices import cpus_near
from ttbundle.runtime.targets.interface import Claim, Launch, TargetPlan
from ttbundle.runtime.targets.tenstorrent import aliases, boards, cabling, chips, kernels, tensors
from ttbundle.runtime.targets.tenstorrent.caches import Pair
from ttbundle.runtime.targets.tenstorrent.environment import target_plan
from ttbundle.runtime.targets.tenstorrent.host import Device
from ttbundle.runtime.targets.tenstorrent.phases import evidence_of
from ttbundle.runtime.targets.tenstorrent.settings import Settings

_SIMULATED_STEP_SECONDS = 3600
"""A step that takes milliseconds on a card can take many minutes on the simulator."""


def plan(launch: Launch) -> TargetPlan:
    """Return the plan of a start on the chips that it would get now."""
    caches = Pair(tensors.cache_of(launch), kernels.cache_of(launch))
    folders = (aliases.peek(launch, cache) for cache in caches)
    return target_plan(launch, likely_chips(launch), caches, *folders)


@contextmanager
def claim(launch: Launch, waiting: Callable[[str], None]) -> Iterator[Claim]:
    """Lock the chips, then the tensors, the kernels and their folders of links."""
    settings: Settings = launch.settings
    host = settings.host
    with ExitStack() as locks:
        chosen = locks.enter_context(lock_chips(launch, waiting))
        # The key comes after the wait, during which someone may have edited the installed code.
        cache, card = tensors.cache_of(launch, remember=True), tensors.card_of(chosen)
        if launch.serves:
            converted = locks.enter_context(tensors.use(cache, launch, card, waiting))
        else:
            converted = locks.enter_context(tensors.use_for_command(cache, launch, card))
        caches = Pair(converted.cache, locks.enter_context(kernels.use(launch)))
        folders = [locks.enter_context(aliases.reserve(launch, each)) for each in caches]

        until_first_answer = locks.enter_context(ExitStack())
        if settings.uses_cards:
            until_first_answer.callback(cabling.forget, launch)

        def confirm(pids: Collection[int]) -> None:
            if settings.uses_cards:
                boards.confirm(host, chosen, pids)
            converted.booted()
            until_first_answer.pop_all()

        claimed = Claim(
            plan=target_plan(launch, chosen, caches, *folders),
            confirm=confirm,
            recover=converted.recover,
            evidence=evidence_of(caches),
        )
        if settings.uses_cards:
            addresses = [device.address for device in chosen]
            yield claimed._replace(chips=addresses, cpus=cpus_near(map(host.pci_dir, chosen)))
        elif settings.simulator:
            names = [f"simulated {device.number}" for device in chosen]
            yield claimed._replace(chips=names, step_seconds=_SIMULATED_STEP_SECONDS)
        else:
            yield claimed._replace(chips=[f"mock {device.number}" for device in chosen])


@contextmanager
def lock_chips(launch: Launch, waiting: Callable[[str], None]) -> Iterator[list[Device]]:
    """Lock free chips for the mesh. Those of a mock or a simulator need no lock."""
    settings: Settings = launch.settings
    if not settings.uses_cards:
        yield _mock_chips(settings)
        return
    host = settings.host
    if not (devices := host.devices()):
        raise chips.no_cards(host)
    candidates, links = chips.candidates(settings, devices), cabling.Cabling(launch)
    with boards.lock(host, settings.mesh, candidates, launch.wait, waiting, links) as chosen:
        if any(host.openers(device) is None for device in chosen):
            say("This driver does not list who has a chip open, so that goes unchecked. Update tt-kmd.")
        yield chosen


def _mock_chips(settings: Settings) -> list[Device]:
    from ttbundle.runtime.targets.tenstorrent import mock

    devices = mock.devices(settings.arch)
    if settings.simulator:
        return devices[: settings.mesh.chips]
    return chips.choose(settings.mesh, chips.candidates(settings, devices)) or []


def likely_chips(launch: Launch) -> list[Device]:
    """Return the chips that a start would get, or none on a host with no cards for the mesh."""
    settings: Settings = launch.settings
    if not settings.uses_cards:
        return _mock_chips(settings)
    devices = settings.host.devices()
    fitting = [device for device in devices if device.arch == settings.arch]
    if chips.choose(settings.mesh, fitting) is None:
        return []
    candidates = chips.candidates(settings, devices)
    with suppress(NoDevices):
        return boards.pick(settings.host, settings.mesh, candidates, cabling.Cabling(launch, may_ask=False))
    return chips.choose(settings.mesh, candidates) or []
