"""The lock file: every package by version and sha256, and what was asked for to get them.

It is JSON because the installer reads it on a host's bare Python 3.10, which cannot read TOML.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from ttbundle.runtime.base.hashes import digest_of
from ttbundle.runtime.base.records import read_record
from ttbundle.runtime.base.tables import Table

FORMAT = 1
_REMEDY = "Restore it from version control, or delete it and run `ttbundle lock` or `ttbundle build` again."


@dataclass(frozen=True)
class Package:
    """One pinned file."""

    name: str
    version: str
    origin: Literal["conda", "index", "hub", "local"]
    file: str
    """conda: `<subdir>/<archive>`. index and local: the file's name. hub: `<repo>@<commit>/<path>`."""
    sha256: str
    license: str = ""
    provides: str = ""
    """The name that Python code knows it by, where that is not `name`: torch, vllm."""
    requires: Sequence[str] = ()
    """Its dependencies, where the resolver must take them from here and not from an index."""
    given: bool = False
    """It came by `--wheel`, so a rebuild keeps it although the spec does not name it."""
    commit: str = ""
    """For a wheel that was built from git or from a clean checkout: the commit."""
    source_sha256: str = ""
    """For a wheel that was built from source: the hash of the source's files."""
    git_source: str = ""
    """A digest of the `git+` address that named `commit`. The address itself could name a host's path."""

    @property
    def distribution(self) -> str | None:
        """Return its name to Python's packaging tools. Most conda packages have none."""
        return self.provides or (None if self.origin == "conda" else self.name)


@dataclass(frozen=True)
class Request:
    """What a spec and its target ask of the resolvers. A lock is current while this is unchanged."""

    python: str
    glibc: str
    conda: Sequence[str]
    vllm: str
    """`<distribution>==<version>`."""
    vllm_from_sdist: bool
    requirements: Sequence[str] = ()
    constraints: Sequence[str] = ()
    overrides: Sequence[str] = ()
    excludes: Sequence[str] = ()
    hub_wheels: Mapping[str, str] = field(default_factory=dict)
    """Package name -> `hf://` source."""
    target: str = "cpu"
    """The kind of target that it is for."""

    @property
    def site_packages(self) -> str:
        """Return the path of the packages within an environment."""
        return f"lib/python{self.python}/site-packages"


@dataclass(frozen=True)
class Lock:
    """A request, and the packages and revisions that answer it."""

    request: Request
    packages: Sequence[Package]
    revisions: Mapping[str, str] = field(default_factory=dict)
    """`repo@branch` -> commit."""
    based_on: str = ""
    """The digest of the spec's lock that this one came from, if the bundle's packages now differ from it."""

    def find(self, name: str) -> Package | None:
        """Return the Python distribution of that (normalised) name, from whichever layer has it."""
        return next((package for package in self.packages if package.distribution == name), None)

    @property
    def wheels(self) -> list[Package]:
        """List the packages that come from no index."""
        return [package for package in self.packages if package.origin in ("hub", "local")]

    @property
    def lineage(self) -> str:
        """Return the digest of the lock that this one started from, which may be its own."""
        return self.based_on or self.digest

    @property
    def unpinned(self) -> dict[str, str]:
        """Return the Hub wheel sources that are not pinned yet, by package name."""
        return {name: source for name, source in self.request.hub_wheels.items() if not self.find(name)}

    @property
    def digest(self) -> str:
        """Identify the environment that this lock installs."""
        return digest_of([sorted(package.sha256 for package in self.packages), self.unpinned])

    @property
    def site_packages(self) -> str:
        """Return the path of the packages within an environment."""
        return self.request.site_packages

    def to_bytes(self) -> bytes:
        """Return the file's content, with one package to a line, so that a diff shows what changed."""
        request = asdict(self.request)
        head = {"format": FORMAT, "target": request.pop("target"), "request": request}
        head |= {"revisions": dict(self.revisions)}
        head |= {"based_on": self.based_on} if self.based_on else {}
        rows = ",\n".join(
            "    " + json.dumps({key: value for key, value in vars(package).items() if value})
            for package in sorted(self.packages, key=lambda each: (each.origin, each.name))
        )
        return f'{json.dumps(head, indent=2)[:-2]},\n  "packages": [\n{rows}\n  ]\n}}\n'.encode()


def read_lock(path: Path) -> Lock:
    """Read a lock of this release or an earlier one."""
    return read_record(path, FORMAT, _lock, _REMEDY)


def _lock(data: Table) -> Lock:
    # The first release did not record the target. Of its two, only one took vLLM from the sdist.
    target = data.get("target") or ("tenstorrent" if data["request"]["vllm_from_sdist"] else "cpu")
    packages = tuple(Package(**_frozen(row)) for row in data["packages"])
    if any(len(bytes.fromhex(each.sha256)) != 32 for each in packages):  # A sha256 is used in store paths.
        raise ValueError
    request = Request(**_frozen(data["request"]), target=str(target))
    return Lock(request, packages, dict(data["revisions"]), data.get("based_on", ""))


def _frozen(row: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in row.items()}
