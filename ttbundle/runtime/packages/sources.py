"""Download packages, and refuse any whose sha256 is not the lock's."""

from __future__ import annotations

import asyncio
import html
import os
import re
import tarfile
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urldefrag, urljoin

from ttbundle.runtime.base import hub
from ttbundle.runtime.base.errors import Failure, NeedsNetwork
from ttbundle.runtime.base.files import stays_inside
from ttbundle.runtime.base.hashes import sha256_file
from ttbundle.runtime.base.hub import HubRef
from ttbundle.runtime.bundle.lockfile import Package, Request
from ttbundle.runtime.packages import layout, tools
from ttbundle.runtime.packages.layout import Moves
from ttbundle.runtime.packages.names import name_of
from ttbundle.runtime.packages.store import Store

if TYPE_CHECKING:
    from rattler import Channel, Client

T = TypeVar("T")
_PARALLEL_DOWNLOADS = 8
_TRIES = 3
_CONDA_HINT = "Check the network, or name a mirror in CONDA_CHANNEL_ALIAS."
_INDEX_HINT = "Check the network, or name a mirror in UV_DEFAULT_INDEX."


@dataclass(frozen=True)
class Sources:
    store: Store
    request: Request
    scratch: Path

    @property
    def platform(self) -> list[str]:
        """Tells uv about the bundle's platform, which need not be this host's."""
        tag = f"x86_64-manylinux_{self.request.glibc.replace('.', '_')}"
        return ["--python-version", self.request.python, "--python-platform", tag, "--only-binary", ":all:"]

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def arrived(self) -> int:
        """How many packages have been downloaded so far, for showing progress."""
        return sum(len(list(self.scratch.glob(each))) for each in ("uv/archive-*/*", "*/arrived", "*/source"))

    def client(self) -> Client:
        tools.require(self.store, "conda")
        from rattler import Client, Config

        return Client.from_config(Config.load_from_default_locations("ttbundle"))

    def channel(self) -> Channel:
        from rattler import Channel

        alias = os.environ.get("CONDA_CHANNEL_ALIAS", "").rstrip("/")
        return Channel(f"{alias}/conda-forge" if alias else "conda-forge")

    def conda(self, packages: Sequence[Package]) -> dict[Package, Path]:
        """Each package, extracted."""
        client = self.client()
        from rattler.package_streaming import download_and_extract

        async def extract(package: Package) -> tuple[Path, bytes]:
            folder, url = self.folder() / "files", self.channel().base_url + package.file
            return folder, (await download_and_extract(client, url, folder))[0]

        async def fetch(package: Package, slots: asyncio.Semaphore) -> Path:
            async with slots:
                what = f"conda-forge's {package.file}"
                folder, sha256 = await _reach(partial(extract, package), what, _CONDA_HINT)
            _check(package, sha256.hex())
            (folder.parent / "arrived").touch()
            return folder

        async def fetch_all() -> list[Path]:
            slots = asyncio.Semaphore(_PARALLEL_DOWNLOADS)
            return await asyncio.gather(*(fetch(package, slots) for package in packages))

        return dict(zip(packages, asyncio.run(fetch_all()), strict=True))

    def wheels(self, packages: Sequence[Package], local: Path) -> dict[Package, Moves]:
        """Each wheel's files, unpacked by uv. `local` is the folder of the bundle's own wheels."""
        site = self.request.site_packages
        found = self.unpack(packages, local)
        moves = {package: layout.wheel_moves(info, package, site) for package, info in found.items()}
        # Two wheels that hold the same path have overwritten each other, so each needs a prefix of its own.
        owners = Counter(name for each in moves.values() for name in each)
        for package, each in moves.items():
            if any(owners[name] > 1 for name in each):
                moves[package] = layout.wheel_moves(self.unpack([package], local)[package], package, site)
        return moves

    def unpack(self, packages: Sequence[Package], local: Path) -> dict[Package, Path]:
        """Each wheel's .dist-info folder, in one new prefix."""
        folder = self.folder()
        lines = [
            f"{self._requirement(package, local)} --hash=sha256:{package.sha256}\n" for package in packages
        ]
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
        tools.require(self.store, "pinning")
        path = self.scratch / "hub" / ref.revision / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            hub.download(ref, name, path)
        return path

    def sdist(self, name: str, file: str) -> Path:
        """Download a source archive. uv cannot without building it, but it does know the user's indexes."""
        client = self.client()
        from rattler.package_streaming import download_bytes, download_to_path

        async def fetch() -> Path:
            pages = [f"{index.rstrip('/')}/{name}/" for index in indexes]
            for page in pages:
                try:
                    text = await _reach(
                        partial(download_bytes, client, page), f"the index of {name}", _INDEX_HINT
                    )
                except NeedsNetwork:
                    if page == pages[-1]:
                        raise
                    continue
                for link in re.findall(r"""href=["']([^"']+)""", text.decode(errors="replace")):
                    url = urldefrag(urljoin(page, html.unescape(link))).url
                    if url.partition("?")[0].endswith(f"/{file}"):
                        await _reach(partial(download_to_path, client, url, target), file, _INDEX_HINT)
                        return target
            raise Failure(f"the package index has no {file}", "Check packages.vllm in the spec.")

        target = self.folder() / file
        listing = tools.uv_pip(self.store, "compile", "-", "--quiet", "--no-header", "--emit-index-url")
        default, *extra = re.findall(r"index-url (\S+)", listing)
        indexes = [*extra, default]
        return asyncio.run(fetch())

    def vllm_sdist(self, package: Package) -> Moves:
        archive = self.sdist(package.name, package.file)
        _check(package, sha256_file(archive))
        return layout.sdist_moves(extract_vllm(archive), package, self.request.site_packages)


def extract_vllm(archive: Path) -> Path:
    """The parts of vLLM's sdist that we use. Only plain files are written, and only below the result."""
    root = archive.with_name("source")
    wanted = ("vllm/", "vllm.egg-info/", "requirements/common.txt", "PKG-INFO", "LICENSE")
    with tarfile.open(archive) as tar:
        for member in tar:
            name = member.name.partition("/")[2]
            if member.isfile() and name.startswith(wanted) and stays_inside(name):
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                tar.makefile(member, root / name)
    return root


async def _reach(call: Callable[[], Awaitable[T]], what: str, hint: str, tries: int = _TRIES) -> T:
    try:
        return await call()
    except Exception as error:  # rattler's errors share no base class
        if "No space left on device" in str(error):
            raise Failure(f"the disk filled up while fetching {what}", "Free some space and retry.") from None
        if tries > 1:  # One dropped connection would cost all the other downloads.
            return await _reach(call, what, hint, tries - 1)
        cause = re.sub(r"//[^/@\s]+@", "//", str(error))  # An address may hold a password.
        raise NeedsNetwork(f"could not fetch {what}: {cause}", hint) from None


def _check(package: Package, sha256: str) -> None:
    if sha256 != package.sha256:
        raise Failure(
            f"{package.file} has sha256 {sha256}, but the lock pins {package.sha256}",
            "If you meant to change it, supply it with `ttbundle build SPEC --wheel FILE`."
            if package.origin == "local"
            else "The download is not the file that was pinned. Retry, and check your mirror.",
        )
