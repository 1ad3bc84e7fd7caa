"""Planning a start, and taking the chips and caches for one."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import NoDevices
from ttbundle.runtime.base.progress import BYTES
from ttbundle.runtime.base.tree import statuses
from ttbundle.runtime.engine.phases import LOADING_MODEL, Evidence, Gauge
from ttbundle.runtime.targets.devices import cpus_near
from ttbundle.runtime.targets.interface import Claim, Launch, TargetPlan
from ttbundle.runtime.targets.tenstorrent import aliases, boards, cabling, chips, kernels, mock, tensors
from ttbundle.runtime.targets.tenstorrent.cache_key import keys_of
from ttbundle.runtime.targets.tenstorrent.caches import Cache, Pair, base_of
from ttbundle.runtime.targets.tenstorrent.environment import target_plan
from ttbundle.runtime.targets.tenstorrent.host import Device
from ttbundle.runtime.targets.tenstorrent.settings import Settings

_SIMULATED_STEP_SECONDS = 3600
"""A step that takes milliseconds on a card can take many minutes on the simulator."""
_SIGNS = {
    r"Opening user mode device driver|Attempting to open mesh device": "Opening the mesh",
    r"multidevice with \d+ devices and grid .* is created": LOADING_MODEL,
}


def plan(launch: Launch) -> TargetPlan:
    """Return the plan of a start on the chips that it would get now."""
    keys = keys_of(launch)
    caches = Pair(Cache(base_of(launch) / keys.tensors), next(kernels.candidates(launch, keys)))
    return target_plan(launch, likely_chips(launch), caches, *(aliases.peek(launch, each) for each in caches))


@contextmanager
def claim(launch: Launch, waiting: Callable[[str], None]) -> Iterator[Claim]:
    """Lock the chips, then the tensor cache, the kernel cache and their folders of symlinks."""
    settings: Settings = launch.settings
    with ExitStack() as locks:
        chosen = locks.enter_context(lock_chips(launch, waiting))
        # Compute the keys after waiting for the chips, as someone may edit the installed code meanwhile.
        keys, card = keys_of(launch, remember=True), tensors.card_of(chosen)
        if launch.serves:
            converted = locks.enter_context(tensors.use(launch, keys.tensors, card, waiting))
        else:
            converted = locks.enter_context(tensors.use_for_command(launch, keys.tensors, card))
        caches = Pair(converted.cache, locks.enter_context(kernels.use(launch, keys)))
        folders = [locks.enter_context(aliases.reserve(launch, each)) for each in caches]
        until_first_answer = locks.enter_context(ExitStack())

        def confirm(pids: Collection[int]) -> None:
            if settings.uses_cards:
                boards.confirm(settings.host, chosen, pids)
            converted.booted()
            until_first_answer.pop_all()

        claimed = Claim(
            plan=target_plan(launch, chosen, caches, *folders),
            chips=[f"{'mock' if settings.mock else 'simulated'} {device.number}" for device in chosen],
            confirm=confirm,
            recover=converted.recover,
            evidence=evidence_of(caches),
        )
        if settings.uses_cards:
            until_first_answer.callback(cabling.forget, launch)
            addresses = [device.address for device in chosen]
            yield claimed._replace(chips=addresses, cpus=cpus_near(map(settings.host.pci_dir, chosen)))
        else:
            yield claimed._replace(step_seconds=_SIMULATED_STEP_SECONDS) if settings.simulator else claimed


def evidence_of(caches: Pair) -> Evidence:
    """Return the signs of a boot's progress: lines in the log, and the growth of the two caches."""

    def converted() -> Iterable[tuple[float, int]]:
        return ((file.st_mtime, file.st_size) for file in statuses(caches.tensors.tensors).values())

    def compiled() -> Iterable[tuple[float, int]]:
        # A kernel is a folder NAME/HASH. A binary with more dots in its name is temporary, or a copy.
        binaries = caches.kernels.kernels.glob("tt-metal-cache*/kernels/*/*/*/*.elf")
        return {
            each.parents[1]: (each.stat().st_mtime, 1) for each in binaries if "." not in each.stem
        }.values()

    return Evidence(
        _SIGNS, (Gauge("Converting tensors", converted, BYTES), Gauge("Compiling kernels", compiled))
    )


@contextmanager
def lock_chips(launch: Launch, waiting: Callable[[str], None]) -> Iterator[list[Device]]:
    """Lock free chips for the mesh. Those of a mock or a simulator need no lock."""
    settings: Settings = launch.settings
    if not settings.uses_cards:
        yield likely_chips(launch)
        return
    host = settings.host
    candidates, links = chips.candidates(settings, chips.present(host)), cabling.Cabling(launch)
    with boards.lock(host, settings.mesh, candidates, launch.wait, waiting, links) as chosen:
        if any(host.openers(device) is None for device in chosen):
            say("This driver does not list who has a chip open, so that goes unchecked. Update tt-kmd.")
        yield chosen


def likely_chips(launch: Launch) -> list[Device]:
    """Return the chips that a start would get, or none on a host with no cards for the mesh."""
    settings: Settings = launch.settings
    devices = settings.host.devices() if settings.uses_cards else mock.devices(settings.arch)
    if settings.simulator:
        return devices[: settings.mesh.chips]
    if not chips.choose(settings.mesh, [device for device in devices if device.arch == settings.arch]):
        return []
    candidates = chips.candidates(settings, devices)
    if settings.uses_cards:
        with suppress(NoDevices):
            return boards.pick(
                settings.host, settings.mesh, candidates, cabling.Cabling(launch, may_ask=False)
            )
    return chips.choose(settings.mesh, candidates)
