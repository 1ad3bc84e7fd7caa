"""Commands that check a bundle, and carry it to another host, to the Hub or to tt-model."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ttbundle.cli.common import bundle_argument, cli, json_option, opened_bundle_argument, show
from ttbundle.runtime.base.console import say, size
from ttbundle.runtime.base.errors import BadUsage

if TYPE_CHECKING:
    from ttbundle.runtime.bundle import Bundle

_PATH = click.Path(path_type=Path)


@cli.command("verify")
@bundle_argument
@click.option("--repair", is_flag=True, help="Restore those files, keeping a copy of your edits in .saved/.")
@json_option
def verify_bundle(bundle: Path, repair: bool, as_json: bool) -> int:
    """Name each changed, missing or extra file of BUNDLE, and print its digest."""
    from ttbundle.verify.outcome import verify

    outcome = verify(bundle, os.environ, repair=repair)
    show(as_json, outcome.to_json(), "\n".join(outcome.lines()))
    return outcome.exit_code


@cli.command("pack")
@bundle_argument
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, readable=False, allow_dash=True, path_type=Path),
    help="The file, or - for standard output. Default: <folder>.tar.zst.",
)
@click.option("--weights", is_flag=True, help="Add the weights and the drafter, fetching them if need be.")
@click.option("--warm", is_flag=True, help="Add the tensor and kernel caches.")
@click.option("--keep-edits", is_flag=True, help="Pack a folder that fails `verify`, as it is.")
@json_option
def pack_bundle(bundle: Path, output: Path | None, as_json: bool, **options: bool) -> None:
    """Write an installed bundle as one .tar.zst. Plain tar and ./run.sh are enough at the other end."""
    from ttbundle.ship.archive.pack import is_standard_output, pack

    if as_json and is_standard_output(output):
        raise BadUsage("--json and the archive cannot share standard output", "Name a file with -o.")
    result = pack(bundle, output, os.environ, **options)
    text = "".join(f"Kept your change to {name}\n" for name in result.edits)
    text += f"Packed {size(result.unpacked_bytes)} into {size(result.packed_bytes)}: {result.archive}\n"
    text += f"Archive's sha256: {result.sha256}\nBundle's digest:  {result.digest}"
    if is_standard_output(output):
        say(text)
    else:
        show(as_json, result._asdict(), text)


@cli.command("unpack")
@click.argument("archive", type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path))
@click.option("-o", "--output", type=_PATH, help="The folder. Default: the bundle's name.")
@json_option
def unpack_bundle(archive: Path, output: Path | None, as_json: bool) -> None:
    """Check and extract an archive, keeping the state of any older version there.

    ARCHIVE may be - for standard input.
    """
    from ttbundle.operate.names import remember
    from ttbundle.ship.archive.unpack import unpack

    result = unpack(archive, output, os.environ)
    remember(result.bundle, os.environ)
    text = f"{'Updated' if result.updated else 'Unpacked'} {result.bundle}\nBundle's digest: {result.digest}"
    show(as_json, result._asdict(), f"{text}\nNext: ./run.sh")


@cli.command("push")
@opened_bundle_argument
@click.argument("repo")
@click.option(
    "--private/--public",
    default=None,
    help="Default: a new repo is private, and an existing one stays as it is.",
)
@json_option
def push_bundle(bundle: Bundle, repo: str, private: bool | None, as_json: bool) -> None:
    """Upload BUNDLE's recipe to REPO (org/name[@branch]) on the Hub."""
    from ttbundle.ship.hub.push import push

    result = push(bundle, repo, private=private)
    visibility = "private" if result.private else "public"
    text = "".join(f"Pushed {name} as you edited it in the bundle\n" for name in result.edited)
    text += f"{result.url} ({visibility}): {len(result.uploaded)} uploaded, {len(result.deleted)} deleted"
    show(as_json, result._asdict(), f"{text}\nNext: ttbundle pull {result.repo}@{result.commit}")


@cli.command("pull")
@click.argument("repo")
@click.option("-o", "--output", type=_PATH, help="The folder. Default: the repo's name.")
@json_option
def pull_bundle(repo: str, output: Path | None, as_json: bool) -> None:
    """Fetch the bundle in REPO (org/name[@commit, branch or tag]), or update it in place."""
    from ttbundle.operate.names import remember
    from ttbundle.ship.hub.pull import pull

    result = pull(repo, output, os.environ)
    remember(result.bundle, os.environ)
    text = f"{result.bundle} is {result.repo}@{result.commit}: {len(result.downloaded)} downloaded"
    show(as_json, result._asdict(), f"{text}\nNext: ./run.sh")


@cli.command("register")
@opened_bundle_argument
@click.option("--name", help="Register as local/NAME. Default: the bundle's name.")
@json_option
def register_bundle(bundle: Bundle, name: str | None, as_json: bool) -> None:
    """Let tt-model serve, list and stop BUNDLE, as local/<name>."""
    from ttbundle.ship.tt_model.register import register

    result = register(bundle, name, os.environ)
    text = f"{result.id} is now {result.bundle}" + (f", and was {result.replaced}" if result.replaced else "")
    show(as_json, result._asdict(), f"{text}\nNext: tt-model serve {result.id} --local-only")


@cli.command("import")
@click.argument("source")
@click.option("-o", "--output", type=_PATH, help="A new folder. Default: <name>-spec.")
@json_option
def import_tt_model(source: str, output: Path | None, as_json: bool) -> None:
    """Turn a tt-model bundle (schema 6; a folder or a Hub repo) into a spec."""
    from ttbundle.ship.tt_model.importer import import_bundle

    result = import_bundle(source, output)
    text = f"Wrote {result.spec}\n"
    for title, lines in (("Not carried over:", result.not_carried_over), ("To fix first:", result.problems)):
        text += "\n  ".join([title, *lines]) + "\n" if lines else ""
    command = "check" if result.problems else "build"
    show(as_json, result._asdict(), f"{text}Next: ttbundle {command} {shlex.quote(str(result.spec))}")
