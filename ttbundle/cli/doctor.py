"""Commands that look at a host and at what a bundle keeps on it."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import click

from ttbundle.cli.common import BundleType, bundle_argument, cli, echo_json, json_option
from ttbundle.runtime.base.console import columns, paint, size, wrap
from ttbundle.runtime.base.hints import point_hints_at, with_real_commands


class _WithTargetOptions(click.Command):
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
    from ttbundle.operate.doctor import examine_bundle, examine_host
    from ttbundle.runtime.bundle import open_bundle
    from ttbundle.runtime.launch.options import Options, profile_in

    given = {
        f"--{name.replace('_', '-')}": "" if value is True else value
        for name, value in for_target.items()
        if value
    }
    if bundle:
        options = Options(profile=profile or profile_in(os.environ), target=given)
        findings = examine_bundle(open_bundle(bundle, os.environ), os.environ, options)
    elif profile or given:
        raise click.UsageError(f"{next(iter(given), '--profile')} needs a BUNDLE.")
    else:
        point_hints_at(spec="SPEC")
        findings = examine_host(os.environ)
    failures = [finding.failure for finding in findings if finding.failure]
    if as_json:
        checks = [
            {
                "subject": f.subject,
                "ok": not f.failure,
                "detail": with_real_commands(f.detail),
                "remedy": f.failure and with_real_commands(f.failure.hint),
            }
            for f in findings
        ]
        echo_json({"ok": not failures, "checks": checks})
    else:
        for finding in findings:
            mark = paint("FAIL", "red", sys.stdout) if finding.failure else paint("ok  ", "green", sys.stdout)
            text = wrap(with_real_commands(str(finding.failure or finding.detail)), columns(sys.stdout), 16)
            click.echo(f"{mark} {finding.subject:<10} {text}")
    return failures[0].exit_code if failures else 0


@cli.command()
@bundle_argument
@click.option("--prune", is_flag=True, help="Remove those that no profile, server or other bundle uses.")
@json_option
def caches(bundle: Path, prune: bool, as_json: bool) -> None:
    """Show the tensor and kernel caches of BUNDLE, with their sizes."""
    from ttbundle.operate.caches import caches_of
    from ttbundle.runtime.bundle import open_bundle

    found = caches_of(open_bundle(bundle, os.environ), os.environ, prune=prune)
    if as_json:
        echo_json([cache._asdict() for cache in found])
        return
    for cache in found:
        use = f"used by {cache.kept_for}" if cache.kept_for else "removed" if cache.pruned else "unused"
        sizes = f"tensors {size(cache.tensor_bytes)}, kernels {size(cache.kernel_bytes)}"
        click.echo(f"{cache.path}\n  {cache.about}{' (mock)' * cache.mock}: {sizes}; {use}")
    if not found:
        click.echo("There are no tensor or kernel caches.")
