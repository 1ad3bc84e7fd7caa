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

from ttbundle.runtime.base import download, hub
from ttbundle.runtime.base.errors import Failure, NeedsNetwork
from ttbundle.runtime.base.files import require_space
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.hub import HubRef
from ttbundle.runtime.base.secrets import redact
from ttbundle.runtime.bundle.lockfile import Package, Request
from ttbundle.runtime.packages import layout, tools, vllm
from ttbundle.runtime.packages.layout import Moves
from ttbundle.runtime.packages.names import name_of
from ttbundle.runtime.packages.store import Store

if TYPE_CHECKING:
    from rattler import Channel, Client

CONDA_HINT = "Check the network, or name a mirror in CONDA_CHANNEL_ALIAS."
_PARALLEL_DOWNLOADS = 8


@dataclass(frozen=True)
class Sources:
    """conda-forge, the package index and the Hub, as one request sees them. Downloads go to `scratch`."""

    store: Store
    request: Request
    scratch: Path

    @property
    def platform(self) -> list[str]:
        """The options that tell uv about the bundle's platform, which need not be this host's."""
        tag = f"x86_64-manylinux_{self.request.glibc.replace('.', '_')}"
        return ["--python-version", self.request.python, "--python-platform", tag, "--only-binary", ":all:"]

    def folder(self) -> Path:
        """Make a new, empty folder."""
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def arrived(self) -> int:
        """Return how many packages have been downloaded so far, for showing progress."""
        return sum(len(list(self.scratch.glob(each))) for each in ("uv/archive-*/*", "*/arrived"))

    def fetch(self, layer: Sequence[Package], local: Path) -> dict[Package, Moves]:
        """Download and unpack packages of one layer. `local` is the folder of the bundle's own wheels."""
        if layer[0].origin == "conda":
            return {each: layout.conda_moves(raw, self.request) for each, raw in self.conda(layer).items()}
        moves = self._wheel_moves(layer, local)
        # Two wheels that hold the same path have overwritten each other, so each needs a prefix of its own.
        owners = Counter(name for each in moves.values() for name in each)
        for package in layer:
            if any(owners[name] > 1 for name in moves[package]):
                moves |= self._wheel_moves([package], local)
        return moves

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

    def conda(self, packages: Sequence[Package]) -> dict[Package, Path]:
        """Download conda packages, and return the folder that each was extracted into."""
        client = self.client()
        from rattler.package_streaming import download_and_extract

        async def fetch(package: Package, slots: asyncio.Semaphore) -> Path:
            archive = self.folder() / Path(package.file).name
            async with slots:
                await _download(client, self.channel().base_url + package.file, archive)
            _check(package, await asyncio.to_thread(sha256_file, archive))
            try:
                await download_and_extract(client, archive.as_uri(), archive.with_name("files"))
            except Exception as error:  # The archive is the pinned one, so the disk is at fault.
                raise Failure(f"could not extract {archive}: {error}", "Free some space and retry.") from None
            archive.unlink()
            archive.with_name("arrived").touch()
            return archive.with_name("files")

        async def fetch_all() -> list[Path]:
            slots = asyncio.Semaphore(_PARALLEL_DOWNLOADS)
            return await asyncio.gather(*(fetch(package, slots) for package in packages))

        return dict(zip(packages, asyncio.run(fetch_all()), strict=True))

    def _wheel_moves(self, packages: Sequence[Package], local: Path) -> dict[Package, Moves]:
        found = self.unpack(packages, local)
        return {package: layout.wheel_moves(info, package, self.request) for package, info in found.items()}

    def unpack(self, packages: Sequence[Package], local: Path) -> dict[Package, Path]:
        """Have uv install wheels into one new prefix, and return each one's .dist-info folder."""
        folder = self.folder()
        wheels = map(vllm.as_wheel, packages)
        lines = [f"{self._requirement(wheel, local)} --hash=sha256:{wheel.sha256}\n" for wheel in wheels]
        (folder / "pins.txt").write_text("".join(lines))
        tools.uv_pip(
            self.store,
            *("install", "-r", str(folder / "pins.txt"), "--require-hashes", "--no-deps", *self.platform),
            *("--prefix", str(folder / "prefix"), "--cache-dir", str(self.scratch / "uv")),
            *("--link-mode", "hardlink", "--no-compile-bytecode", "--quiet"),
        )
        infos = folder.glob("prefix/lib/python*/site-packages/*.dist-info")
        by_name = {name_of(info.name.partition("-")[0]): info for info in infos}
        return {package: by_name[package.name] for package in packages}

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
            path.parent.mkdir(parents=True, exist_ok=True)
            hub.download(ref, name, path)
        return path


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
