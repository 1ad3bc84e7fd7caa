"""The commands that look at a host, and at what bundles keep on it."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ttbundle.cli.common import BundleType, cli, echo_json, json_option, opened_bundle_argument, show
from ttbundle.cli.help import Command
from ttbundle.runtime.base.console import columns, paint, size, wrap
from ttbundle.runtime.base.hints import point_hints_at, with_real_commands

if TYPE_CHECKING:
    from ttbundle.runtime.bundle import Bundle


class _WithTargetOptions(Command):
    """A command that also takes the targets' own options. They are imported only when it is used."""

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        from ttbundle.runtime.targets import TARGET_OPTIONS

        params = super().get_params(ctx)
        for flag, option in TARGET_OPTIONS.items():
            value = click.Path(dir_okay=False, resolve_path=True) if option.takes_file else None
            text = f"Check for a start with {flag}."
            params = [click.Option([flag], type=value, is_flag=not value, help=text), *params]
        return params


@cli.command(cls=_WithTargetOptions)
@click.argument("bundle", required=False, type=BundleType())
@click.option("--profile", help="Check for this profile.")
@json_option
def doctor(bundle: Path | None, profile: str | None, as_json: bool, **for_target: str | bool | None) -> int:
    """Check that this host can serve BUNDLE, or any bundle, and say what fixes it if not."""
    from ttbundle.operate.maintain import examine_bundle, examine_host
    from ttbundle.runtime.bundle import open_bundle
    from ttbundle.runtime.bundle.plan import profile_in
    from ttbundle.runtime.launch.options import Options

    given = {f"--{name.replace('_', '-')}": "" if on is True else on for name, on in for_target.items() if on}
    if bundle:
        options = Options(profile=profile or profile_in(os.environ), target=given)
        findings = examine_bundle(open_bundle(bundle, os.environ), os.environ, options)
    elif profile or given:
        raise click.UsageError(f"{next(iter(given), '--profile')} needs a BUNDLE.")
    else:
        point_hints_at(spec="SPEC")
        findings = examine_host(os.environ)
    failures = [finding.failure for finding in findings if finding.failure]
    checks = []
    for finding in findings:
        subject, failure, detail = finding.subject, finding.failure, with_real_commands(finding.detail)
        remedy = failure and with_real_commands(failure.hint)
        checks.append({"subject": subject, "ok": not failure, "detail": detail, "remedy": remedy})
        if not as_json:
            mark = paint("FAIL", "red", sys.stdout) if failure else paint("ok  ", "green", sys.stdout)
            text = wrap(with_real_commands(str(failure or detail)), columns(sys.stdout), 16)
            click.echo(f"{mark} {subject:<10} {text}")
    if as_json:
        echo_json({"ok": not failures, "checks": checks})
    return failures[0].exit_code if failures else 0


@cli.command()
@opened_bundle_argument
@click.option("--prune", is_flag=True, help="Remove those that no profile, server or other bundle uses.")
@json_option
def caches(bundle: Bundle, prune: bool, as_json: bool) -> None:
    """Show the tensor and kernel caches of BUNDLE, with their sizes."""
    from ttbundle.operate.maintain import caches_of

    found, lines = caches_of(bundle, os.environ, prune=prune), []
    for each in found:
        use = f"used by {each.kept_for}" if each.kept_for else "removed" if each.pruned else "unused"
        sizes = f"tensors {size(each.tensor_bytes)}, kernels {size(each.kernel_bytes)}"
        lines.append(f"{each.path}\n  {each.about}{' (mock)' if each.mock else ''}\n  {sizes}; {use}")
    show(
        as_json,
        [each._asdict() for each in found],
        "\n".join(lines) or "There are no tensor or kernel caches.",
    )


@cli.group()
def cache() -> None:
    """Show or prune the package store that installs copy from (TTBUNDLE_CACHE_DIR)."""


@cache.command()
@json_option
def info(as_json: bool) -> None:
    """Show where the store is, and its size."""
    from ttbundle.runtime.packages.store import open_store

    found = open_store(os.environ).usage()
    show(as_json, found._asdict(), f"{found.path}: {found.packages} packages, {size(found.bytes)}")


@cache.command()
@click.option(
    "--days",
    type=click.FloatRange(0),
    default=30,
    metavar="N",
    help="Keep what was used in the last N days. [default: 30]",
)
@click.option("--all", "everything", is_flag=True, help="Keep nothing.")
@json_option
def prune(days: float, everything: bool, as_json: bool) -> None:
    """Remove packages that no recent install used. Installed bundles do not need them."""
    from ttbundle.runtime.packages.store import open_store

    removed = open_store(os.environ).prune(0 if everything else days)
    show(as_json, removed._asdict(), f"Removed {removed.packages} packages, {size(removed.bytes)}")
