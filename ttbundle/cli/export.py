"""export systemd, container, kubernetes, llama-swap and sbom."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ttbundle.cli.common import BundleType, bundle_argument, cli
from ttbundle.runtime.base.console import say

if TYPE_CHECKING:
    from ttbundle.runtime.bundle import Bundle
    from ttbundle.ship.export.service import Export


_FILE = click.Path(dir_okay=False, readable=False)
_output = click.option("-o", "--output", type=_FILE, default="-", help="Default: stdout.")


@cli.group()
def export() -> None:
    """Write files for systemd, containers, Kubernetes or llama-swap, or an SBOM."""


def _write(made: Export, output: str, bundle: Bundle) -> None:
    from ttbundle.runtime.base.files import write_atomic
    from ttbundle.runtime.base.ownership import save_aside

    data, path = made.text.encode(), Path(output).resolve()
    if output not in ("-", "/dev/stdout") and path.is_file() and path.read_bytes() not in (b"", data):
        # Save the old file before replacing it, since people edit their units and Containerfiles.
        save_aside(path.parent, [path.name], bundle.root, was=bundle.root)
        write_atomic(path, data, path.stat().st_mode & 0o777)
    else:
        with click.open_file(output, "wb") as file:
            file.write(data)
    for note in made.notes:
        say(note)


def exporter(make: Callable[..., Export]) -> click.Command:
    """Make a command that opens one bundle, and writes what `make` returns for it."""

    @export.command()
    @bundle_argument
    @_output
    @wraps(make)
    def command(bundle: Path, output: str, **options: Any) -> None:
        from ttbundle.runtime.bundle import open_bundle

        opened = open_bundle(bundle, {})
        _write(make(opened, **options), output, opened)

    return command


def serving(make: Callable[..., Export]) -> Callable[..., Export]:
    """Give a command run.sh's arguments: the usual ones as options, and any other after `--`."""

    @click.option("--profile", metavar="NAME", help="One of the spec's profiles.")
    @click.option("--port", metavar="N", help="Default: the spec's, else 8000.")
    @click.argument("rest", nargs=-1, type=click.UNPROCESSED, metavar="[-- RUN.SH ARGUMENTS]")
    @wraps(make)
    def command(bundle: Bundle, rest: tuple[str, ...], **options: Any) -> Export:
        given = {name: options.pop(name, None) for name in ("profile", "host", "port")}
        args = [word for name, value in given.items() if value is not None for word in (f"--{name}", value)]
        return make(bundle, [*args, *rest], **options)

    return command


@exporter
@serving
@click.option("--host", metavar="ADDRESS", help="Default: 127.0.0.1. Any other needs VLLM_API_KEY.")
@click.option("--user", metavar="NAME", help="Default: the folder's owner, or ttbundle if that is root.")
@click.option(
    "--state", type=click.Path(file_okay=False, path_type=Path), help="Default: /var/lib/ttbundle/<unit>."
)
@click.option("--rootless", is_flag=True, help="For `systemctl --user`. The state is then the bundle itself.")
def systemd(bundle: Bundle, args: list[str], user: str | None, state: Path | None, rootless: bool) -> Export:
    """Write a hardened unit that serves BUNDLE in place."""
    from ttbundle.ship.export.systemd import unit, user_unit

    if rootless and user:
        raise click.UsageError("A --rootless unit runs as you, so it takes no --user.")
    return user_unit(bundle, args, state) if rootless else unit(bundle, args, user, state)


@exporter
@serving
@click.option(
    "--base", default="debian:12-slim", show_default=True, metavar="IMAGE", help="What to build on."
)
def container(bundle: Bundle, args: list[str], base: str) -> Export:
    """Write a Containerfile, to build with the installed BUNDLE as its context."""
    from ttbundle.ship.export.container import containerfile

    return containerfile(bundle, args, base)


@exporter
@serving
@click.option("--image", required=True, metavar="NAME", help="The image built from `export container`.")
@click.option("--replicas", type=click.IntRange(0, 10000), default=1, show_default=True)
@click.option("--storage", default="200Gi", show_default=True, metavar="SIZE", help="Each replica's state.")
@click.option("--memory", default="8Gi", show_default=True, metavar="SIZE", help="A request, not a limit.")
@click.option("--hugepages/--no-hugepages", default=True, help="Nodes with the IOMMU on need none.")
def kubernetes(bundle: Bundle, args: list[str], **pods: Any) -> Export:
    """Write replicas that claim their cards, and a Service."""
    from ttbundle.ship.export.kubernetes import Pods, manifests

    return manifests(bundle, args, Pods(**pods))


@export.command("llama-swap")
@click.argument("words", nargs=-1, required=True, metavar="BUNDLE... [-- RUN.SH ARGUMENTS]")
@_output
def llama_swap(words: tuple[str, ...], output: str) -> None:
    """Put several bundles behind one URL, each started on demand."""
    from ttbundle.runtime.bundle import open_bundle
    from ttbundle.ship.export.llama_swap import configuration

    names = list(takewhile(lambda word: not word.startswith("-"), words))
    if not names:
        raise click.UsageError("Name at least one BUNDLE.")
    bundles = [open_bundle(BundleType().convert(name, None, None), {}) for name in names]
    _write(configuration(bundles, words[len(names) :]), output, bundles[0])


@exporter
@click.option("--ask-hub", is_flag=True, help="Read the licences that the spec leaves out from the Hub.")
def sbom(bundle: Bundle, ask_hub: bool) -> Export:
    """List the packages, the weights and their licences, as CycloneDX JSON."""
    from ttbundle.ship.export.sbom import sbom

    return sbom(bundle, ask_hub=ask_hub)
