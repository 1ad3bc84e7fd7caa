"""The cheap checks of a host and a bundle. Each failure carries its remedy."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from ttbundle.runtime.base.errors import Failure, NoDevices
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.targets.interface import Finding, Launch
from ttbundle.runtime.targets.tenstorrent import boards, placement, sfpi
from ttbundle.runtime.targets.tenstorrent.chips import count
from ttbundle.runtime.targets.tenstorrent.failures import DRIVER_HINT, HUGEPAGES_HINT, RESET_HINT
from ttbundle.runtime.targets.tenstorrent.host import HUGEPAGES, Device, Host
from ttbundle.runtime.targets.tenstorrent.library import find_package, find_ttnn
from ttbundle.runtime.targets.tenstorrent.mesh import BLACKHOLE, WORMHOLE
from ttbundle.runtime.targets.tenstorrent.settings import Settings, settle

# UMD refuses anything older.
_OLDEST_DRIVER = "2.0.0"
_OLDEST_FIRMWARE = {WORMHOLE: "18.3.0", BLACKHOLE: "18.5.0"}
_NO_ANSWER = "255.255.255.255"
"""A read from a hung PCI device gives all ones."""
_PLUGIN = "vllm-tt-plugin"


def for_launch(launch: Launch) -> list[Finding]:
    settings, host = settle(launch), Host.of(launch)
    if launch.mock_mesh:
        return [plugin(launch.bundle)]
    if not (devices := host.devices()):
        return [Finding.failed("cards", placement.no_cards(host)), plugin(launch.bundle)]
    finding, chosen = _chips(host, settings, devices, launch.wait)
    return [finding, *_health(host, chosen), plugin(launch.bundle), *_sfpi(launch.bundle, host)]


def for_host(host: Host) -> list[Finding]:
    if not (devices := host.devices()):
        return [Finding.failed("cards", placement.no_cards(host))]
    taken = boards.busy(host)
    cards = [
        Finding(
            f"card {position}",
            f"{device}, {device.arch}, " + (f"held by {taken[device]}" if device in taken else "free"),
        )
        for position, device in enumerate(devices)
    ]
    version = sfpi.version_of(sfpi.on_host(host))
    toolchain = f"{version} on the host" if version else "none on the host; a bundle installs its own"
    opened = [_opens(host, device) for device in devices if device not in taken]
    return [*cards, *_health(host, devices), Finding("SFPI", toolchain), *opened]


def _opens(host: Host, device: Device) -> Finding:
    """All that can be tried with no ttnn at hand."""
    try:
        os.close(os.open(host.node(device), os.O_RDWR | os.O_NONBLOCK))
    except OSError as error:
        return Finding.failed("open", NoDevices(f"{device} does not open: {error.strerror}", RESET_HINT))
    return Finding("open", f"{host.node(device)} opens; `ttbundle doctor BUNDLE` also starts the chips")


def _chips(
    host: Host, settings: Settings, devices: Sequence[Device], wait: float
) -> tuple[Finding, list[Device]]:
    try:
        candidates = placement.candidates(settings, devices)
        if wait:
            return Finding("chips", f"{count(candidates)} to wait for"), candidates
        chosen = boards.pick(host, settings.mesh, candidates)
    except NoDevices as failure:
        return Finding.failed("chips", failure), list(devices)
    return Finding("chips", f"{settings.mesh.name} on {', '.join(map(str, chosen))}, free"), chosen


def _health(host: Host, devices: Sequence[Device]) -> list[Finding]:
    return [_driver(host, devices), _firmware(devices), _host_memory(host, devices)]


def _driver(host: Host, devices: Sequence[Device]) -> Finding:
    version = host.driver_version()
    if _older(version, _OLDEST_DRIVER):
        return Finding.failed(
            "driver", NoDevices(f"the driver is {version}, and ttnn needs {_OLDEST_DRIVER}", DRIVER_HINT)
        )
    for device in devices:
        if not os.access(host.node(device), os.R_OK | os.W_OK):
            hint = "Install tt-kmd's udev rule, or join the group that owns that file."
            return Finding.failed("driver", NoDevices(f"you may not open {host.node(device)}", hint))
    return Finding("driver", version or "loaded")


def _firmware(devices: Sequence[Device]) -> Finding:
    for device in devices:
        if device.firmware == _NO_ANSWER:
            return Finding.failed("firmware", NoDevices(f"{device} does not answer", RESET_HINT))
        if _older(device.firmware, oldest := _OLDEST_FIRMWARE.get(device.arch, "")):
            message = f"{device} has firmware {device.firmware}, and ttnn needs {oldest}"
            return Finding.failed("firmware", NoDevices(message, "Update it with `tt-flash`."))
    return Finding("firmware", ", ".join(sorted({device.firmware or "not reported" for device in devices})))


def _older(version: str, oldest: str) -> bool:
    found, wanted = ([int(part) for part in re.findall(r"[0-9]+", text)] for text in (version, oldest))
    # Firmware from before the present numbering starts with 80.
    return any(found) and (found[0] >= 80 or [*found, 0, 0] < wanted)


def _host_memory(host: Host, devices: Sequence[Device]) -> Finding:
    needed, pages = sum(not host.has_iommu(device) for device in devices), host.hugepages()
    if pages < needed:
        message = f"with no IOMMU, {HUGEPAGES} needs {needed} hugepages of 1 GiB, and it has {pages}"
        return Finding.failed("hugepages", NoDevices(message, HUGEPAGES_HINT))
    return Finding("hugepages", f"{pages} of 1 GiB" if needed else "not needed, as the IOMMU is on")


def plugin(bundle: Bundle) -> Finding:
    if bundle.lock.find(_PLUGIN) or _PLUGIN in bundle.lock.unpinned or find_package(bundle, "vllm_tt_plugin"):
        return Finding("plugin", f"{_PLUGIN} is among the wheels")
    return Finding.failed(
        "plugin",
        Failure(
            f"{bundle.plan.name} has no {_PLUGIN}, which vLLM needs to reach ttnn and which is on no index",
            "Make its wheel from https://github.com/tenstorrent/vllm-tt-plugin (`pip wheel --no-deps .`), "
            "and build the bundle again with `--wheel FILE`.",
        ),
    )


def _sfpi(bundle: Bundle, host: Host) -> list[Finding]:
    if (ttnn := find_ttnn(bundle)) is None:
        return []
    if folder := sfpi.find(bundle, ttnn, host):
        if complaint := sfpi.missing_library(bundle, folder):
            hint = (
                "`ttbundle verify BUNDLE --repair` restores the libraries in venv/lib. If it wants a newer "
                "glibc, delete sfpi/ and run ./install.sh here, to get the build for this distribution."
            )
            return [Finding.failed("SFPI", Failure(f"the SFPI at {folder} does not run: {complaint}", hint))]
        return [Finding("SFPI", str(folder))]
    if (release := sfpi.wanted(ttnn)) is None:
        hint = f"Install the one that this ttnn was built with at {sfpi.on_host(host)}."
        return [
            Finding.failed("SFPI", Failure("there is no SFPI, and this ttnn does not name its version", hint))
        ]
    other = sfpi.version_of(sfpi.on_host(host))
    but = f"the host's is {other}" if other else "it is not installed"
    message = f"this ttnn compiles its kernels with SFPI {release.version}, but {but}"
    return [Finding.failed("SFPI", Failure(message, release.remedy(host)))]
