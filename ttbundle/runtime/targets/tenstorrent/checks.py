"""The cheap checks of a host and a bundle, for a start and for `doctor`. Each failure carries its remedy."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ttbundle.runtime.base.errors import BadUsage, Failure, NoDevices
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.targets.devices import Unusable
from ttbundle.runtime.targets.interface import Finding, Launch
from ttbundle.runtime.targets.tenstorrent import PLUGIN, boards, cabling, chips, sfpi
from ttbundle.runtime.targets.tenstorrent.failures import DRIVER_HINT, HUGEPAGES_HINT, RESET_HINT
from ttbundle.runtime.targets.tenstorrent.host import HUGEPAGES, Device, Host
from ttbundle.runtime.targets.tenstorrent.mesh import BLACKHOLE, WORMHOLE
from ttbundle.runtime.targets.tenstorrent.settings import Settings

# UMD refuses anything older.
_OLDEST_DRIVER = "2.0.0"
_OLDEST_FIRMWARE = {WORMHOLE: "18.3.0", BLACKHOLE: "18.5.0"}
_NO_ANSWER = "255.255.255.255"
"""A read from a hung PCI device gives all ones."""


def for_launch(launch: Launch) -> list[Finding]:
    """Check the chips, the plugin and SFPI that a launch needs."""
    settings: Settings = launch.settings
    found = [plugin(launch.bundle)]
    if settings.mock:
        return found
    if settings.simulator:
        found.insert(0, Finding.of("simulator", _simulator, settings.simulator))
    else:
        try:
            found = [*_cards(launch, chips.present(settings.host)), *found]
        except NoDevices as failure:
            return [Finding.failed("cards", failure), *found]
    if ttnn := sfpi.find_ttnn(launch.bundle):
        found.append(Finding.of("SFPI", sfpi.check, launch.bundle, ttnn, settings.host))
    return found


def _cards(launch: Launch, devices: Sequence[Device]) -> list[Finding]:
    settings: Settings = launch.settings
    candidates = []
    try:
        candidates = chips.candidates(settings, devices)
        chosen = boards.pick(settings.host, settings.mesh, candidates, cabling.Cabling(launch))
        found = Finding("chips", f"{settings.mesh.name} on {', '.join(map(str, chosen))}, free")
    except NoDevices as failure:
        chosen, found = chips.choose(settings.mesh, candidates), Finding.failed("chips", failure)
        if launch.wait and candidates and not isinstance(failure, Unusable):
            found = Finding("chips", f"{chips.count(candidates)} to wait for")
    return [found, *health(settings.host, chosen or devices)]


def health(host: Host, devices: Sequence[Device]) -> list[Finding]:
    """Check the driver, the firmware and the host's memory for these devices."""
    return [
        Finding.of("driver", _driver, host, devices),
        Finding.of("firmware", _firmware, devices),
        Finding.of("hugepages", _hugepages, host, devices),
    ]


def _driver(host: Host, devices: Sequence[Device]) -> str:
    version = host.driver_version()
    if _older(version, _OLDEST_DRIVER):
        raise NoDevices(f"the driver is {version}, and ttnn needs {_OLDEST_DRIVER}", DRIVER_HINT)
    for node in map(host.node, devices):
        if not os.access(node, os.R_OK | os.W_OK):
            hint = "Install tt-kmd's udev rule, or join the group that owns that file."
            raise NoDevices(f"you may not open {node}", hint)
    return version or "loaded"


def _firmware(devices: Sequence[Device]) -> str:
    for device in devices:
        if device.firmware == _NO_ANSWER:
            raise NoDevices(f"{device} does not answer", RESET_HINT)
        if _older(device.firmware, oldest := _OLDEST_FIRMWARE.get(device.arch, "")):
            message = f"{device} has firmware {device.firmware}, and ttnn needs {oldest}"
            raise NoDevices(message, "Update it with `tt-flash`.")
    return ", ".join(sorted({device.firmware or "not reported" for device in devices}))


def _older(version: str, oldest: str) -> bool:
    found, wanted = ([int(part) for part in re.findall(r"[0-9]+", text)] for text in (version, oldest))
    # Old firmware used another numbering, which starts with 80.
    return any(found) and (found[0] >= 80 or [*found, 0, 0] < wanted)


def _hugepages(host: Host, devices: Sequence[Device]) -> str:
    needed = chips.count([device for device in devices if not host.has_iommu(device)])
    pages = host.hugepages()
    if pages < needed:
        message = f"with no IOMMU, {HUGEPAGES} needs {needed} hugepages of 1 GiB, and it has {pages}"
        raise NoDevices(message, HUGEPAGES_HINT)
    return f"{pages} of 1 GiB" if needed else "not needed, as the IOMMU is on"


def _simulator(library: Path) -> str:
    """Refuse a simulator that is not a readable ELF file. ttnn would notice only late in a boot."""
    if library.is_file() and os.access(library, os.R_OK):
        with library.open("rb") as file:
            if file.read(4) == b"\x7fELF":
                return str(library)
    hint = "Give --simulator a libttsim.so of tenstorrent/ttsim: the one for `bh`, or `bh_x2` for two chips."
    raise BadUsage(f"{library} is not a shared library that you can read", hint)


def plugin(bundle: Bundle) -> Finding:
    """Check that the bundle has the vLLM plugin."""
    lock = bundle.lock
    if lock.find(PLUGIN) or PLUGIN in lock.unpinned or (bundle.site_packages / "vllm_tt_plugin").is_dir():
        return Finding("plugin", f"{PLUGIN} is among the wheels")
    failure = Failure(
        f"{bundle.plan.name} has no {PLUGIN}, which vLLM needs to reach ttnn and which is on no index",
        "Name your copy of tenstorrent/vllm-tt-plugin under [wheels] in ~/.config/ttbundle/config.toml, "
        "or with `--wheel SOURCE`, and build again. docs/supported-models.md says which commit fits.",
    )
    return Finding.failed("plugin", failure)
