"""Download packages, and refuse any whose sha256 is not the lock's."""

from __future__ import annotations

import asyncio
import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ttbundle.runtime.base import download
from ttbundle.runtime.base.errors import Failure, NeedsNetwork
from ttbundle.runtime.base.files import remove_tree, require_space, write_atomic
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.hub import HubRef, transfers
from ttbundle.runtime.base.hub.client import find_file
from ttbundle.runtime.base.secrets import redact
from ttbundle.runtime.base.tree import make_parents
from ttbundle.runtime.base.workers import workers
from ttbundle.runtime.bundle.lockfile import Package, Request
from ttbundle.runtime.packages import tools
from ttbundle.runtime.packages.contents import listed_by
from ttbundle.runtime.packages.layout import add_to_store
from ttbundle.runtime.packages.names import name_of
from ttbundle.runtime.packages.store import Store

if TYPE_CHECKING:
    from rattler import Channel, Client

CONDA_HINT = "Check the network, or name a mirror in CONDA_CHANNEL_ALIAS."
_PARALLEL_DOWNLOADS = 8


@dataclass(frozen=True)
class Sources:
    """Fetches a request's packages from conda-forge, the package index and the Hub, into `scratch`."""

    store: Store
    request: Request
    scratch: Path

    def uv_pip(self, command: str, *arguments: str, vllm_from_sdist: bool) -> None:
        """Run `uv pip COMMAND` for the bundle's platform, which need not be this host's."""
        tag = f"x86_64-manylinux_{self.request.glibc.replace('.', '_')}"
        options = ["--python-version", self.request.python, "--python-platform", tag]
        env = {}
        if vllm_from_sdist:
            # vLLM's sdist names setuptools as its build backend, so shadow that with vllm_backend.py.
            backend = self.folder() / "setuptools/build_meta.py"
            write_atomic(backend, Path(__file__).with_name("vllm_backend.py").read_bytes())
            backend.with_name("__init__.py").touch()
            options += ["--no-binary", "vllm", "--no-build-isolation"]
            env = {"PYTHONPATH": str(backend.parents[1])}
        tools.uv_pip(self.store, command, "--quiet", "--only-binary", ":all:", *options, *arguments, env=env)

    def folder(self) -> Path:
        """Make a new, empty folder."""
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def arrived(self, conda: Sequence[Package]) -> int:
        """Count the wheels that have arrived, and those of the `conda` packages, for showing progress."""
        stored = sum(self.store.unpacked(package, self.request).folder.exists() for package in conda)
        return stored + len(list(self.scratch.glob("uv/archive-*/*")))

    def client(self, timeout: int | None = None) -> Client:
        """rattler's client, with the user's mirrors and logins. `timeout` limits a whole request."""
        tools.require(self.store, "conda")
        from rattler import Client, Config

        return Client.from_config(Config.load_from_default_locations("ttbundle"), timeout=timeout)

    def channel(self) -> Channel:
        """conda-forge, or the user's mirror of it."""
        from rattler import Channel

        alias = os.environ.get("CONDA_CHANNEL_ALIAS", "").rstrip("/")
        return Channel(f"{alias}/conda-forge" if alias else "conda-forge")

    def fetch_conda(self, packages: Sequence[Package]) -> None:
        """Put conda packages into the store, each as soon as it has arrived."""
        client = self.client()
        from rattler.package_streaming import download_and_extract

        async def fetch(package: Package, slots: asyncio.Semaphore) -> None:
            archive, root = self.folder() / Path(package.file).name, self.folder() / "files"
            async with slots:
                await _download(client, self.channel().base_url + package.file, archive)
            _check(package, await asyncio.to_thread(sha256_file, archive))
            try:
                await download_and_extract(client, archive.as_uri(), root)
            except Exception as error:  # The archive is the pinned one, so the disk is at fault.
                raise Failure(f"could not extract {archive}: {error}", "Free some space and retry.") from None
            archive.unlink()
            await asyncio.to_thread(add_to_store, self.store, package, self.request, root)

        async def fetch_all() -> None:
            slots = asyncio.Semaphore(_PARALLEL_DOWNLOADS)
            await asyncio.gather(*(fetch(package, slots) for package in packages))

        asyncio.run(fetch_all())

    def fetch_wheels(self, packages: Sequence[Package], local: Path) -> None:
        """Put Python packages into the store. `local` is the folder of the bundle's own wheels."""
        roots = self.unpack(packages, local)
        with workers() as pool:
            adding = [
                pool.submit(add_to_store, self.store, each, self.request, roots[each]) for each in roots
            ]
            remove_tree(self.scratch / "uv")
            for task in adding:
                task.result()

    def unpack(self, packages: Sequence[Package], local: Path) -> dict[Package, Path]:
        """Install packages with uv, and split the result into one prefix for each package."""
        prefix, pins = self.folder(), self.folder() / "pins.txt"
        lines = [f"{self._requirement(each, local)} --hash=sha256:{each.sha256}\n" for each in packages]
        pins.write_text("".join(lines))
        self.uv_pip(
            *("install", "-r", str(pins), "--require-hashes", "--no-deps", "--prefix", str(prefix)),
            *("--cache-dir", str(self.scratch / "uv"), "--link-mode", "hardlink", "--no-compile-bytecode"),
            vllm_from_sdist=any(package.file.endswith(".tar.gz") for package in packages),
        )
        (site,) = prefix.glob("lib/python*/site-packages")  # uv names this after the host's Python.
        site = site.parent.rename(prefix / Path(self.request.site_packages).parent) / site.name
        listed = {
            name_of(info.name.partition("-")[0]): listed_by(info, prefix) for info in site.glob("*.dist-info")
        }
        owners = Counter(name for names in listed.values() for name in (*names, *{*map(_top, names)} - names))
        roots: dict[Package, Path] = {}
        for package in packages:
            names = listed[package.name]
            if any(owners[name] > 1 for name in names):  # Two wheels have overwritten each other.
                roots |= self.unpack([package], local)
                continue
            roots[package] = root = self.folder() / "files"
            moves = list({_top(name) if owners[_top(name)] == 1 else name for name in names})
            make_parents(root, moves)
            for name in moves:
                (prefix / name).rename(root / name)
        return roots

    def _requirement(self, package: Package, local: Path) -> str:
        if package.origin == "index":
            return f"{package.name}=={package.version}"
        path = local / package.file
        if package.origin == "hub":
            repo, _, rest = package.file.partition("@")
            commit, _, name = rest.partition("/")
            path = self.from_hub(HubRef(repo, commit), name)
        elif not path.is_file():
            raise Failure(f"{path} is missing", "Supply it again: ttbundle build SPEC --wheel FILE")
        _check(package, sha256_file(path))
        return f"{package.name} @ {path.as_uri()}"

    def from_hub(self, ref: HubRef, name: str) -> Path:
        """Download one file of a Hub repo."""
        tools.require(self.store, "pinning")
        path = self.scratch / "hub" / ref.revision / name
        if not path.exists():
            transfers.fetch(ref, find_file(ref, name), path)
        return path


def _top(name: str) -> str:
    """Return a file's top-level entry in site-packages, which can be moved with a single rename."""
    return "/".join(name.split("/")[:4])


async def _download(client: Client, url: str, target: Path) -> None:
    """Download by the rules of `base.download`, but through rattler, which knows the user's mirrors."""
    from rattler.package_streaming import download_to_writer

    for pause in download.PAUSES:
        await asyncio.sleep(pause)
        with target.open("wb") as file:
            transfer = asyncio.ensure_future(download_to_writer(client, url, file))
            had = -download.STALL_BYTES
            while not transfer.done() and file.tell() - had >= download.STALL_BYTES:
                had = file.tell()
                await asyncio.wait([transfer], timeout=download.STALL_SECONDS)
            if transfer.cancel():
                cause = "the transfer stalled"
            elif error := transfer.exception():
                cause = redact(str(error))
            else:
                return
        require_space(target, 1 << 20, f"fetching {target.name}", "Free some space and retry.")
    raise NeedsNetwork(f"could not fetch conda-forge's {target.name}: {cause}", CONDA_HINT)


def _check(package: Package, sha256: str) -> None:
    if sha256 != package.sha256:
        raise Failure(
            f"{package.file} has sha256 {sha256}, but the lock pins {package.sha256}",
            "If you meant to change it, supply it with `ttbundle build SPEC --wheel FILE`."
            if package.origin == "local"
            else "The download is not the file that was pinned. Retry, and check your mirror.",
        )
