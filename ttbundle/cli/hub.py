"""Commands that move a recipe to and from the Hugging Face Hub."""

from __future__ import annotations

import os
from pathlib import Path

import click

from ttbundle.cli.common import bundle_argument, cli, echo_json, json_option
from ttbundle.runtime.base.console import report


@cli.command("push")
@bundle_argument
@click.argument("repo")
@click.option(
    "--private/--public",
    default=None,
    help="Default: a new repo is private, and an existing one stays as it is.",
)
@json_option
def push_bundle(bundle: Path, repo: str, private: bool | None, as_json: bool) -> None:
    """Upload BUNDLE's recipe to REPO (org/name[@branch]) on the Hub."""
    from ttbundle.runtime.bundle import open_bundle
    from ttbundle.ship.hub.listing import repo_ref
    from ttbundle.ship.hub.push import push

    result = push(open_bundle(bundle, os.environ), repo_ref(repo), private=private)
    if as_json:
        echo_json(vars(result))
        return
    for name in result.edited:
        report(f"Pushed {name} as you edited it in the bundle")
    visibility = "private" if result.private else "public"
    report(f"{result.url} ({visibility}): {len(result.uploaded)} uploaded, {len(result.deleted)} deleted")
    report(f"Next: ttbundle pull {result.repo}@{result.commit}")


@cli.command("pull")
@click.argument("repo")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="The folder. Default: the repo's name.")
@json_option
def pull_bundle(repo: str, output: Path | None, as_json: bool) -> None:
    """Fetch the bundle in REPO (org/name[@commit, branch or tag]), or update it in place."""
    from ttbundle.operate.names import remember
    from ttbundle.runtime.packages.store import open_store
    from ttbundle.ship.hub.listing import repo_ref
    from ttbundle.ship.hub.pull import pull

    result = pull(repo_ref(repo), output, open_store(os.environ))
    remember(result.bundle, os.environ)
    if as_json:
        echo_json(vars(result))
        return
    report(f"{result.bundle} is {result.repo}@{result.commit}: {len(result.downloaded)} downloaded")
    report("Next: ./run.sh")
