"""Which GPUs a server gets: reading a grant, choosing and locking free ones, and confirming their use."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager

from ttbundle.runtime.base.console import say, size
from ttbundle.runtime.base.errors import NoDevices
from ttbundle.runtime.base.host import read_attribute
from ttbundle.runtime.base.locks import locked
from ttbundle.runtime.targets.cuda.host import Gpu, Host
from ttbundle.runtime.targets.cuda.settings import GRANT, ORDER
from ttbundle.runtime.targets.cuda.wheels import Needs
from ttbundle.runtime.targets.devices import (
    describe_holders,
    lock_devices,
    lock_holders,
    pci_address,
    require_placement,
)

_IDLE_BYTES = 256 << 20
"""The most memory in use on an idle GPU. Idle shows a few MiB, and even an empty CUDA context takes more."""
_FORMS = "Give indices (0,1), UUIDs (GPU-...) or PCI addresses (0000:01:00.0), or unset it to take free GPUs."
_MIG_HINT = "Grant a whole GPU. `sudo nvidia-smi -i INDEX -mig 0` turns MIG off."


def require_driver(host: Host, needs: Needs) -> str:
    """Return the driver's version, or refuse one that is missing, too old or without its libraries."""
    version = host.driver_version()
    if int(version.partition(".")[0]) < needs.oldest_driver:
        wheels = f"wheels for CUDA {needs.cuda}" if needs.cuda else "vLLM's wheels"
        raise NoDevices(
            f"the driver is {version}, and {wheels} need {needs.oldest_driver} or later",
            "Update the driver, or give wheels for an older CUDA under [packages.wheels].",
        )
    host.libraries()
    return version


def refusal(gpu: Gpu, needs: Needs) -> NoDevices | None:
    """Return the reason why a GPU can never serve these wheels, if there is one."""
    if gpu.mig:
        return NoDevices(f"{gpu} is split into MIG devices, which ttbundle does not support", _MIG_HINT)
    if not gpu.capability:
        return NoDevices(f"{gpu} does not answer", "Reset it with `sudo nvidia-smi --gpu-reset`, or reboot.")
    for wheel, code in needs.code.items():
        if code and not code.runs_on(gpu.capability):
            return NoDevices(
                f"{gpu} has compute capability {gpu.capability / 10}, and {wheel} has code for {code}",
                "Use another GPU, or give wheels that were built for this one under [packages.wheels].",
            )
    return None


def candidates(host: Host, needs: Needs, count: int) -> list[Gpu]:
    """Return the GPUs that a start may choose from, best first. Refuse if even waiting would not help."""
    require_driver(host, needs)
    present = host.gpus()
    offered, granted = allowed(host, present), GRANT in host.environ
    refusals = [each for gpu in offered if (each := refusal(gpu, needs))]
    usable = [gpu for gpu in offered if not refusal(gpu, needs)]
    if refusals and (granted or len(usable) < count):
        hints = dict.fromkeys(each.hint for each in refusals)
        raise NoDevices("\n".join(each.message for each in refusals), "\n".join(hints))
    if not choose(host, usable, count):
        has, found = f"{GRANT} grants" if granted else "this host has", ", ".join(map(str, usable)) or "none"
        raise NoDevices(
            f"target.gpus asks for {count} GPUs of one kind, and {has} {found}",
            "Grant more GPUs, or lower target.gpus.",
        )
    return usable


def allowed(host: Host, present: Sequence[Gpu]) -> list[Gpu]:
    """Return the granted GPUs in their order, or with no grant all of them, the largest first.

    A bad entry refuses the whole grant. CUDA itself would go on with the entries before it.
    """
    if GRANT not in host.environ:
        return sorted(present, key=lambda gpu: -gpu.total_bytes)
    words = host.environ[GRANT].replace(",", " ").split()
    if not words:
        raise NoDevices(f"{GRANT} is set but grants no GPU", _FORMS)
    mixed = len({gpu.name for gpu in present}) > 1
    if mixed and host.environ.get(ORDER) != "PCI_BUS_ID" and any(map(str.isdecimal, words)):
        raise NoDevices(
            f"{GRANT} contains an index, and CUDA and nvidia-smi count unlike GPUs differently",
            f"Give UUIDs, or set {ORDER}=PCI_BUS_ID to count as nvidia-smi does.",
        )
    return list(dict.fromkeys(_named(word, present) for word in words))


def _named(word: str, present: Sequence[Gpu]) -> Gpu:
    if word.upper().startswith("MIG-"):
        raise NoDevices(
            f"{GRANT} names the MIG device {word[:80]!r}, which ttbundle does not support", _MIG_HINT
        )
    if word.upper().startswith("GPU-"):  # As in CUDA, the start of a UUID is enough.
        found = [gpu for gpu in present if gpu.uuid.lower().startswith(word.lower())]
    else:
        wanted = pci_address(word) or word
        found = [gpu for index, gpu in enumerate(present) if wanted in (gpu.address, str(index))]
    if len(found) != 1:
        listing = "".join(f"\n  {index}: {gpu} {gpu.uuid}" for index, gpu in enumerate(present))
        raise NoDevices(
            f"{GRANT} contains {word[:80]!r}, which is not one GPU of this host:{listing}", _FORMS
        )
    return found[0]


def choose(host: Host, gpus: Sequence[Gpu], count: int) -> list[Gpu]:
    """Return `count` GPUs of the same model, on one NUMA node if possible, or [] if there are too few."""
    nodes = {gpu: read_attribute(host.pci_dir(gpu) / "numa_node") for gpu in gpus}
    alike = [[other for other in gpus if other.name == gpu.name] for gpu in gpus]
    near = [
        [other for other in same if nodes[other] == nodes[gpu]] for gpu, same in zip(gpus, alike, strict=True)
    ]
    return next((group[:count] for group in (*near, *alike) if len(group) >= count), [])


def busy(host: Host) -> dict[str, str]:
    """Return the UUID of each GPU that is not free, with a description of who holds it."""
    with locked(host.driver_dir, folder=True):
        return _busy(host)


def _busy(host: Host) -> dict[str, str]:
    processes, taken = host.processes(), {}
    for gpu in host.gpus():
        if pids := lock_holders(host.pci_dir(gpu)) or processes.get(gpu.uuid):
            taken[gpu.uuid] = f"held by {describe_holders(pids)}"
        elif _has_memory_taken(gpu):
            taken[gpu.uuid] = f"in use: a process that cannot be seen from here has {size(gpu.used_bytes)}"
    return taken


def _has_memory_taken(gpu: Gpu) -> bool:
    # A GPU that drives a display always has some memory in use by the desktop.
    return gpu.used_bytes > (gpu.total_bytes // 4 if gpu.has_screen else _IDLE_BYTES)


def pick(host: Host, offered: Sequence[Gpu], count: int) -> list[Gpu]:
    """Return the GPUs that a start would take now."""
    return _free(host, offered, count, busy(host))


def lock(
    host: Host, offered: Sequence[Gpu], count: int, wait: float, waiting: Callable[[str], None]
) -> AbstractContextManager[list[Gpu]]:
    """Choose free GPUs, and lock them."""
    return lock_devices(
        host.driver_dir,
        lambda: _free(host, offered, count, _busy(host)),
        lambda chosen: map(host.pci_dir, chosen),
        wait,
        waiting,
    )


def _free(host: Host, offered: Sequence[Gpu], count: int, taken: dict[str, str]) -> list[Gpu]:
    if chosen := choose(host, [gpu for gpu in offered if gpu.uuid not in taken], count):
        return chosen
    held = "".join(f"\n  {gpu} is {taken[gpu.uuid]}" for gpu in offered if gpu.uuid in taken)
    raise NoDevices(
        f"too few GPUs are free for target.gpus = {count}:{held}",
        "Stop one of them, or queue for the GPUs with --wait SECONDS.",
    )


def confirm(host: Host, chosen: Collection[Gpu], pids: Collection[int]) -> None:
    """Refuse a server that the driver does not see on exactly the chosen GPUs."""
    processes, present = host.processes(), host.gpus()
    given = {gpu.address for gpu in chosen}

    def used_by(ids: Collection[int]) -> set[str]:
        return {gpu.address for gpu in present if not processes.get(gpu.uuid, set()).isdisjoint(ids)}

    used = used_by(pids)
    if not used and host.in_container():
        # The chosen GPUs were idle when they were locked, so what computes on them now is the server.
        used = used_by({pid for gpu in chosen for pid in processes.get(gpu.uuid, ()) if pid})
    if by_memory := not used and host.in_container():
        used = given & {gpu.address for gpu in present if _has_memory_taken(gpu) or not gpu.total_bytes}
    require_placement(given, used, f"Check that no package of the spec changes {GRANT}.")
    if by_memory:
        say("The driver does not list the server's processes. Its GPUs are in use; the others go unchecked.")
