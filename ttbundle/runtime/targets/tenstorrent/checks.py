"""The checks of a host and a bundle, for a start and for `doctor`. Each failure carries its remedy."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import Failure, NoDevices
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.targets.devices import Unusable
from ttbundle.runtime.targets.interface import Finding, Launch
from ttbundle.runtime.targets.tenstorrent import boards, cabling, chips, sfpi, simulator, tensors
from ttbundle.runtime.targets.tenstorrent.failures import (
    DRIVER_HINT,
    HUGEPAGES_HINT,
    KNOWN_FAILURES,
    RESET_HINT,
)
from ttbundle.runtime.targets.tenstorrent.host import HUGEPAGES, Device, Host
from ttbundle.runtime.targets.tenstorrent.library import find_package, find_ttnn
from ttbundle.runtime.targets.tenstorrent.mesh import BLACKHOLE, WORMHOLE
from ttbundle.runtime.targets.tenstorrent.settings import Settings
from ttbundle.runtime.targets.tenstorrent.start import likely_chips, lock_chips

# UMD refuses anything older.
_OLDEST_DRIVER = "2.0.0"
_OLDEST_FIRMWARE = {WORMHOLE: "18.3.0", BLACKHOLE: "18.5.0"}
_NO_ANSWER = "255.255.255.255"
"""A read from a hung PCI device gives all ones."""
_PLUGIN = "vllm-tt-plugin"
_OPEN_SECONDS = 300
_OPEN_MESH = """\
import sys, ttnn
ttnn.close_mesh_device(ttnn.open_mesh_device(ttnn.MeshShape(*map(int, sys.argv[1:]))))
"""


def for_launch(launch: Launch) -> list[Finding]:
    """Make the cheap checks of the chips, the plugin and SFPI that a launch needs."""
    settings: Settings = launch.settings
    host = settings.host
    if settings.mock:
        return [plugin(launch.bundle)]
    if settings.simulator:
        return [simulator.check(settings.simulator), plugin(launch.bundle), *_sfpi(launch.bundle, host)]
    if not (devices := host.devices()):
        return [Finding.failed("cards", chips.no_cards(host)), plugin(launch.bundle)]
    finding, chosen = _chips(launch, devices)
    return [finding, *_health(host, chosen), plugin(launch.bundle), *_sfpi(launch.bundle, host)]


def for_host(host: Host) -> list[Finding]:
    """Check every card of a host, with no bundle."""
    if not (devices := host.devices()):
        return [Finding.failed("cards", chips.no_cards(host))]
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
    """Open a device's file, which is all that can be tried with no ttnn at hand."""
    try:
        os.close(os.open(host.node(device), os.O_RDWR | os.O_NONBLOCK))
    except OSError as error:
        return Finding.failed("open", NoDevices(f"{device} does not open: {error.strerror}", RESET_HINT))
    return Finding("open", f"{host.node(device)} opens; `ttbundle doctor BUNDLE` also starts the chips")


def _chips(launch: Launch, devices: Sequence[Device]) -> tuple[Finding, list[Device]]:
    settings: Settings = launch.settings
    candidates = []
    try:
        candidates = chips.candidates(settings, devices)
        chosen = boards.pick(settings.host, settings.mesh, candidates, cabling.Cabling(launch))
    except NoDevices as failure:
        likely = chips.choose(settings.mesh, candidates) or list(devices)
        if launch.wait and candidates and not isinstance(failure, Unusable):
            return Finding("chips", f"{chips.count(candidates)} to wait for"), likely
        return Finding.failed("chips", failure), likely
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
    needed = chips.count([device for device in devices if not host.has_iommu(device)])
    pages = host.hugepages()
    if pages < needed:
        message = f"with no IOMMU, {HUGEPAGES} needs {needed} hugepages of 1 GiB, and it has {pages}"
        return Finding.failed("hugepages", NoDevices(message, HUGEPAGES_HINT))
    return Finding("hugepages", f"{pages} of 1 GiB" if needed else "not needed, as the IOMMU is on")


def plugin(bundle: Bundle) -> Finding:
    """Check that the bundle has the vLLM plugin."""
    if bundle.lock.find(_PLUGIN) or _PLUGIN in bundle.lock.unpinned or find_package(bundle, "vllm_tt_plugin"):
        return Finding("plugin", f"{_PLUGIN} is among the wheels")
    return Finding.failed(
        "plugin",
        Failure(
            f"{bundle.plan.name} has no {_PLUGIN}, which vLLM needs to reach ttnn and which is on no index",
            "Name your copy of tenstorrent/vllm-tt-plugin under [wheels] in ~/.config/ttbundle/config.toml, "
            "or with `--wheel SOURCE`, and build again. docs/supported-models.md says which commit fits.",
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


def cache_state(launch: Launch) -> Finding:
    """Say whether the next boot is warm, and fail if a cold one may fill the disk."""
    cache = tensors.cache_of(launch)
    if tensors.is_warm(cache, tensors.card_of(likely_chips(launch))):
        return Finding("caches", f"warm, in {cache.folder}")
    failure = tensors.shortage(cache, launch)
    return Finding.failed("caches", failure) if failure else Finding("caches", tensors.COLD)


def open_mesh(launch: Launch, env: Mapping[str, str]) -> Finding:
    """Have ttnn open and close the mesh, as a card can look healthy and still not open."""
    from tempfile import TemporaryDirectory

    from ttbundle.runtime.base.programs import ProgramTimedOut, run

    settings: Settings = launch.settings._replace(grant=env["TT_VISIBLE_DEVICES"])
    launch = launch._replace(settings=settings)
    mesh = settings.mesh
    say(f"Opening the mesh {mesh.name}")
    command = [str(launch.bundle.python), "-I", "-c", _OPEN_MESH, str(mesh.rows), str(mesh.columns)]
    # With a kernel cache of its own, this also checks the compiler, and disturbs no boot.
    with lock_chips(launch, say), TemporaryDirectory(dir=launch.private_dir) as scratch:
        own = dict.fromkeys(("TT_METAL_CACHE", "TT_METAL_LOGS_PATH", "TMPDIR"), scratch)
        try:
            done = run(command, env={**env, **own}, cwd=scratch, timeout=_OPEN_SECONDS, check=False)
        except ProgramTimedOut:
            message = f"the mesh did not open in {_OPEN_SECONDS} s"
            return Finding.failed("open", NoDevices(message, RESET_HINT))
    if done.returncode:
        cabling.forget(launch)
        return Finding.failed("open", _open_failure(done.stdout + done.stderr, done.returncode))
    kind = "mock mesh" if settings.mock else "simulated mesh" if settings.simulator else "mesh"
    return Finding("open", f"ttnn opened and closed the {kind} {mesh.name} on {settings.grant}")


def _open_failure(output: str, code: int) -> Failure:
    for pattern, failure in KNOWN_FAILURES:
        if re.search(pattern, output):
            return failure
    # ttnn follows its message with a native backtrace, each line of which starts with dashes.
    lines = [line for line in output.splitlines() if not line.lstrip().startswith("---")]
    tail = "".join(f"\n  {line[:300]}" for line in lines[-6:])
    return NoDevices(f"ttnn could not open the mesh (exit {code}):{tail}", RESET_HINT)
