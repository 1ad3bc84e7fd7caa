"""The checks that only `doctor` makes."""

import os
from collections.abc import Mapping
from tempfile import TemporaryDirectory

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import NoDevices
from ttbundle.runtime.base.programs import ProgramTimedOut, run
from ttbundle.runtime.engine.diagnosis import meaning_of
from ttbundle.runtime.targets.interface import Finding, Launch
from ttbundle.runtime.targets.tenstorrent import boards, cabling, chips, sfpi, tensors
from ttbundle.runtime.targets.tenstorrent.cache_key import keys_of
from ttbundle.runtime.targets.tenstorrent.caches import Cache, base_of
from ttbundle.runtime.targets.tenstorrent.checks import health
from ttbundle.runtime.targets.tenstorrent.failures import KNOWN_FAILURES, RESET_HINT
from ttbundle.runtime.targets.tenstorrent.host import Device, Host
from ttbundle.runtime.targets.tenstorrent.start import likely_chips, lock_chips

_OPEN_SECONDS = 300
_OPEN_MESH = """\
import sys, ttnn
ttnn.close_mesh_device(ttnn.open_mesh_device(ttnn.MeshShape(*map(int, sys.argv[1:]))))
"""


def check_host(environ: Mapping[str, str]) -> list[Finding]:
    """Check every card of a host, with no bundle."""
    host = Host.of(environ)
    try:
        devices = chips.present(host)
    except NoDevices as failure:
        return [Finding.failed("cards", failure)]
    taken, cards = boards.busy(host), []
    for position, device in enumerate(devices):
        state = f"held by {taken[device]}" if device in taken else "free"
        cards.append(Finding(f"card {position}", f"{device}, {device.arch}, {state}"))
    version = sfpi.version_of(sfpi.on_host(host))
    toolchain = f"{version} on the host" if version else "none on the host; a bundle installs its own"
    opened = [Finding.of("open", _open_device, host, device) for device in devices if device not in taken]
    return [*cards, *health(host, devices), Finding("SFPI", toolchain), *opened]


def _open_device(host: Host, device: Device) -> str:
    """Open a device's file, which is all that can be tested without ttnn."""
    try:
        os.close(os.open(host.node(device), os.O_RDWR | os.O_NONBLOCK))
    except OSError as error:
        raise NoDevices(f"{device} does not open: {error.strerror}", RESET_HINT) from None
    return f"{host.node(device)} opens; `ttbundle doctor BUNDLE` also starts the chips"


def diagnose(launch: Launch, env: Mapping[str, str]) -> list[Finding]:
    """Say whether the next boot is warm, and whether the mesh opens: a card can look healthy and not open."""
    return [Finding.of("caches", _caches, launch), Finding.of("open", _open_mesh, launch, env)]


def _caches(launch: Launch) -> str:
    cache = Cache(base_of(launch) / keys_of(launch).tensors)
    if tensors.is_warm(cache, tensors.card_of(likely_chips(launch))):
        return f"warm, in {cache.folder}"
    if failure := tensors.shortage(cache, launch):
        raise failure
    return tensors.COLD


def _open_mesh(launch: Launch, env: Mapping[str, str]) -> str:
    settings = launch.settings._replace(grant=env["TT_VISIBLE_DEVICES"])
    say(f"Opening the mesh {settings.mesh.name}")
    command = [str(launch.bundle.python), "-I", "-c", _OPEN_MESH, *map(str, settings.mesh.shape)]
    # With a kernel cache of its own, this also checks the compiler, and disturbs no boot.
    with (
        lock_chips(launch._replace(settings=settings), say),
        TemporaryDirectory(dir=launch.private_dir) as scratch,
    ):
        own = dict.fromkeys(("TT_METAL_CACHE", "TT_METAL_LOGS_PATH", "TMPDIR"), scratch)
        try:
            done = run(command, env={**env, **own}, cwd=scratch, timeout=_OPEN_SECONDS, check=False)
        except ProgramTimedOut:
            raise NoDevices(f"the mesh did not open in {_OPEN_SECONDS} s", RESET_HINT) from None
    if not done.returncode:
        kind = "mock mesh" if settings.mock else "simulated mesh" if settings.simulator else "mesh"
        return f"ttnn opened and closed the {kind} {settings.mesh.name} on {settings.grant}"
    cabling.forget(launch)
    output = done.stdout + done.stderr
    # ttnn follows its message with a native backtrace, each line of which starts with dashes.
    lines = [line for line in output.splitlines() if not line.lstrip().startswith("---")]
    tail = "".join(f"\n  {line[:300]}" for line in lines[-6:])
    unknown = NoDevices(f"ttnn could not open the mesh (exit {done.returncode}):{tail}", RESET_HINT)
    raise meaning_of(output, KNOWN_FAILURES) or unknown
