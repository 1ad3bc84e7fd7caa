"""export systemd, container, kubernetes and sbom."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ttbundle.cli.common import bundle_argument, cli

if TYPE_CHECKING:
    from ttbundle.runtime.bundle import Bundle
    from ttbundle.ship.export.service import Export


@cli.group()
def export() -> None:
    """Write a systemd unit, a Containerfile, Kubernetes manifests or an SBOM."""


def exporter(make: Callable[..., Export]) -> click.Command:
    @export.command()
    @bundle_argument
    @click.option(
        "-o",
        "--output",
        type=click.Path(dir_okay=False, readable=False),
        default="-",
        help="Default: stdout.",
    )
    @wraps(make)
    def command(bundle: Path, output: str, **options: Any) -> None:
        from ttbundle.runtime.base.console import say
        from ttbundle.runtime.base.files import write_atomic
        from ttbundle.runtime.base.ownership import save_aside
        from ttbundle.runtime.bundle import open_bundle

        opened = open_bundle(bundle, {})
        text, notes = make(opened, **options)
        path = Path(output).resolve()
        if (
            output not in ("-", "/dev/stdout")
            and path.is_file()
            and path.read_bytes() not in (b"", text.encode())
        ):
            # People edit their units and Containerfiles.
            save_aside(path.parent, [path.name], opened.root, was=opened.root)
            write_atomic(path, text.encode(), path.stat().st_mode & 0o777)
        else:
            with click.open_file(output, "wb") as file:
                file.write(text.encode())
        for note in notes:
            say(note)

    return command


def serving(make: Callable[..., Export]) -> Callable[..., Export]:
    """run.sh's arguments: the usual ones as options, and any other after `--`."""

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
def systemd(bundle: Bundle, args: list[str], user: str | None, state: Path | None) -> Export:
    """A hardened unit that serves BUNDLE where it lies."""
    from ttbundle.ship.export.systemd import unit

    return unit(bundle, args, user, state)


@exporter
@serving
@click.option(
    "--base", default="debian:12-slim", show_default=True, metavar="IMAGE", help="What to build on."
)
def container(bundle: Bundle, args: list[str], base: str) -> Export:
    """A Containerfile, to build with the installed BUNDLE as its context."""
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
    """Replicas that claim their cards, and a Service."""
    from ttbundle.ship.export.kubernetes import Pods, manifests

    return manifests(bundle, args, Pods(**pods))


@exporter
@click.option("--ask-hub", is_flag=True, help="Read the licences that the spec leaves out from the Hub.")
def sbom(bundle: Bundle, ask_hub: bool) -> Export:
    """The packages, the weights and their licences, as CycloneDX JSON."""
    from ttbundle.ship.export.sbom import sbom

    return sbom(bundle, ask_hub=ask_hub)
