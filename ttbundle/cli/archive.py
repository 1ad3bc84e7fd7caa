"""Commands that check a bundle, and carry it to a host with no network."""

from __future__ import annotations

import os
from pathlib import Path

import click

from ttbundle.cli.common import bundle_argument, cli, echo_json, json_option
from ttbundle.runtime.base.console import report, say, size
from ttbundle.runtime.base.errors import BadUsage


@cli.command("verify")
@bundle_argument
@click.option("--repair", is_flag=True, help="Restore those files, keeping a copy of your edits in .saved/.")
@json_option
def verify_bundle(bundle: Path, repair: bool, as_json: bool) -> int:
    """Name each changed, missing or extra file of BUNDLE, and print its digest."""
    from ttbundle.verify.outcome import verify

    outcome = verify(bundle, os.environ, repair=repair)
    if as_json:
        echo_json(outcome.to_json())
    else:
        report("\n".join(outcome.lines()))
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
def pack_bundle(
    bundle: Path, output: Path | None, weights: bool, warm: bool, keep_edits: bool, as_json: bool
) -> None:
    """Write an installed bundle as one .tar.zst. Plain tar and ./run.sh are enough at the other end."""
    from ttbundle.ship.archive.pack import is_standard_output, pack

    if as_json and is_standard_output(output):
        raise BadUsage("--json and the archive cannot share standard output", "Name a file with -o.")
    result = pack(bundle, output, os.environ, weights=weights, warm=warm, keep_edits=keep_edits)
    if as_json:
        echo_json(vars(result))
        return
    tell = say if is_standard_output(output) else report
    for name in result.edits:
        tell(f"Kept your change to {name}")
    tell(f"Packed {size(result.unpacked_bytes)} into {size(result.packed_bytes)}: {result.archive}")
    tell(f"Archive's sha256: {result.sha256}")
    tell(f"Bundle's digest:  {result.digest}")


@cli.command("unpack")
@click.argument("archive", type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path))
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), help="The folder. Default: the bundle's name."
)
@json_option
def unpack_bundle(archive: Path, output: Path | None, as_json: bool) -> None:
    """Check and extract an archive, keeping the state of any older version there.

    ARCHIVE may be - for standard input.
    """
    from ttbundle.operate.names import remember
    from ttbundle.ship.archive.unpack import unpack

    result = unpack(archive, output, os.environ)
    remember(result.bundle, os.environ)
    if as_json:
        echo_json(vars(result))
        return
    report(f"{'Updated' if result.updated else 'Unpacked'} {result.bundle}\nBundle's digest: {result.digest}")
    report("Next: ./run.sh")
