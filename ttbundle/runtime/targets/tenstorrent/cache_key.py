"""Cache keys. Each is a digest of everything that affects the cache's content, and of nothing else."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.hashes import digest_of, sha256_file
from ttbundle.runtime.base.records import read_memo, write_record
from ttbundle.runtime.base.tree import walk_through_links
from ttbundle.runtime.bundle import ADAPTERS, METADATA, Bundle
from ttbundle.runtime.targets.interface import Launch
from ttbundle.runtime.targets.tenstorrent import sfpi
from ttbundle.runtime.targets.tenstorrent.settings import SIZES, Settings

_DEVICE_ONLY = (
    r"fabric_(config|reliability_mode)|trace_(mode|region_size)|l1_small_size|worker_l1_size"
    r"|enable_model_warmup|sample_on_device_mode"
)
"""[target.config] keys that only set up the device. They affect no tensor, and ttnn keys kernels on them."""
_QUIET = (
    r"(VLLM_LOGGING|VLLM_LOG|LOGURU|TT_LOGGER|TT_METAL_LOGGER|TT_METAL_LOG|TQDM)_\w+|TT_METAL_INSPECTOR\w*"
    r"|\w+_(LOG_?LEVEL|VERBOSITY|NUM_THREADS|TIMEOUT(_S|_MS|_SECS?|_SECONDS)?)"
    r"|VLLM_CONFIGURE_LOGGING|TORCH_LOGS|PYTHON(WARNINGS|FAULTHANDLER)|NO_COLOR|TOKENIZERS_PARALLELISM"
)
"""Logging, timeout and thread-count variables, left out of the keys. A bare LOG could mean a logarithm."""
_TENSTORRENTS = ("ttnn", "models")
"""Tenstorrent's two packages. Both are always hashed, as an adapter of any name may import `models`."""
_TTNN_LIBRARIES = ("ttnn/build", "ttnn.libs")
_TTNN_KERNELS = ("ttnn/runtime", "ttnn/tt_metal", "ttnn/ttnn")
_HASHED_SEPARATELY = {*_TTNN_LIBRARIES, *_TTNN_KERNELS, "ttnn/tt_metal/pre-compiled"}
"""Skipped when walking ttnn. All are hashed separately, except the last: large firmware, never edited."""
_KERNEL_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".inc", ".inl", ".tpp", ".S", ".ld")
_SETS_OPT_LEVELS = {".py": b"KernelBuildOptLevel", ".so": b"libtt_metal.so"}
"""By suffix, bytes that show a file may set a kernel's opt_level, which ttnn's own cache key omits."""
_NOT_THE_MODEL = ("ttnn", "vllm", "vllm-tt-plugin")

_File = tuple[str, str, os.stat_result]
"""A file's location-independent name, its real path, and its stat result."""


class Keys(NamedTuple):
    """The keys of a launch's two caches, and what decides whether it can share a kernel cache."""

    tensors: str
    kernels: str
    kernel_sources: str
    """A digest of the C and C++ files in the model's code."""
    sets_opt_level: bool
    """Whether the author's code may set a kernel's opt_level, which could depend on any file or setting."""


class _CodeDigests(NamedTuple):
    """The digests of some files of code."""

    whole: str
    kernel_sources: str
    level_setters: dict[str, str]
    """The sha256 of each file that can choose an opt_level."""


def key_of(value: object) -> str:
    """Return a digest that is short enough to name a cache's folder."""
    return digest_of(value)[:16]


def keys_of(launch: Launch, *, remember: bool = False) -> Keys:
    """Compute a launch's cache keys from its code on disk. `remember` saves the digests for next time."""
    settings: Settings = launch.settings
    bundle, profile = launch.bundle, settings.profile
    libraries, installed = read_installed(bundle, remember=remember)
    adapter = _read(_adapter(bundle))
    switches = {name: value for name, value in profile.env.items() if not re.fullmatch(_QUIET, name)}
    hardware = [settings.arch, "simulator" if settings.simulator else settings.mock]
    ttnn = [*(package.sha256 for package in bundle.lock.packages if package.name == "ttnn"), libraries.whole]
    code = [*_asked_for(bundle), installed.whole, adapter.whole]
    model = {
        "adapter": bundle.plan.adapter and asdict(bundle.plan.adapter),
        "ttnn": ttnn,
        # --keep-tensors keys on the bundle's path instead of its code, so the cache survives edits.
        "code": str(bundle.root) if settings.keep_tensors else code,
        "hardware": [*hardware, settings.mesh.name],
        "switches": switches,
        "config": {
            key: value for key, value in profile.config.items() if not re.fullmatch(_DEVICE_ONLY, key)
        },
        "arguments": settings.shaping,
        "sizes": [profile.serve.get(key) for key in SIZES],
    }
    weights = {
        "weights": [launch.weights.weights_id, bundle.plan.weights.model_name],
        "drafter": profile.drafter and asdict(profile.drafter) | {"weights": launch.weights.drafter_id},
    }
    release = sfpi.wanted(bundle.site_packages / "ttnn")
    setters = installed.level_setters | adapter.level_setters
    sets_opt_level = any(name.partition("/")[0] not in _TENSTORRENTS for name in setters)
    kernels = {
        "ttnn": ttnn,
        "sfpi": release and release.version,
        "hardware": hardware,
        # ttnn's own key misses some TT_METAL_* variables, such as those for map files and the search path.
        "switches": {name: value for name, value in switches.items() if name.startswith("TT_METAL_")},
        "levels": [setters, sets_opt_level and model],
    }
    sources = key_of([installed.kernel_sources, adapter.kernel_sources])
    return Keys(key_of(model | weights), key_of(kernels), sources, sets_opt_level)


def read_installed(bundle: Bundle, *, remember: bool) -> tuple[_CodeDigests, _CodeDigests]:
    """Digest ttnn's libraries and the installed code, reusing a saved digest if no file was touched."""
    libraries = _files((name, bundle.site_packages / name) for name in _TTNN_LIBRARIES)
    code = _files(_roots(bundle))
    return _recall(bundle, "ttnn", libraries, remember), _recall(bundle, "code", code, remember)


def ttnn_kernel_sources(site_packages: Path) -> str:
    """Digest the sources of ttnn's own kernels. There are thousands, so call this only when necessary."""
    return _read(_files((name, site_packages / name) for name in _TTNN_KERNELS)).whole


def _asked_for(bundle: Bundle) -> list[str]:
    """Return the hashes of the named requirements and the given wheels. Any may contain the model's code."""
    lock = bundle.lock
    asked = re.findall(r"[\w-]+", re.sub(r"[_.]", "-", " ".join(lock.request.requirements).lower()))
    named = [package for package in lock.packages if package.name in asked]
    return sorted({package.sha256 for package in (*named, *lock.wheels)})


def _recall(bundle: Bundle, subject: str, files: list[_File], remember: bool) -> _CodeDigests:
    memo = f".cache/{subject}-digests.json"
    seen = digest_of([(name, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for name, _, each in files])
    for folder in (bundle.state, bundle.root):
        if code := read_memo(folder / memo, 1, lambda stored: _CodeDigests(*stored[seen])):
            return code
    code = _read(files)
    if remember:
        with suppress(OSError):
            write_record(bundle.state / memo, 1, **{seen: code})
    return code


def _read(files: Iterable[_File]) -> _CodeDigests:
    hashes, setters = [], {}
    for name, path, _ in files:
        with suppress(PermissionError, FileNotFoundError):
            hashes.append((name, sha256 := sha256_file(path)))
            if (sign := _SETS_OPT_LEVELS.get(name[-3:])) and sign in Path(path).read_bytes():
                setters[name] = sha256
    kernels = [each for each in hashes if each[0].endswith(_KERNEL_SUFFIXES)]
    return _CodeDigests(digest_of(hashes), digest_of(kernels), setters)


def _adapter(bundle: Bundle) -> list[_File]:
    """List the adapter's files. Each start copies them, so their mtimes cannot be used to skip hashing."""
    folders = {
        # Leave out the bundle's name, so that renaming a bundle keeps its caches.
        "." if folder.name == bundle.plan.name else f"./{folder.name}": folder
        for folder in bundle.code.glob(f"{ADAPTERS}/*/")
    }
    return _files(sorted(folders.items()))


def _roots(bundle: Bundle) -> Iterator[tuple[str, Path]]:
    """Yield each place, other than the adapter, from which the server may import the model's code."""
    site, names = bundle.site_packages, set(_TENSTORRENTS)
    if bundle.plan.adapter:
        package = re.split(r"[.:]", bundle.plan.adapter.main_class)[0]
        names |= {package, f"{package}.py"}
    wheels = [each.name for each in bundle.lock.wheels if each.name not in _NOT_THE_MODEL]
    authors = tuple(f"{name.replace('-', '_')}-" for name in wheels)
    # The server also imports from the bundle's root, and from editable installs, which .pth files list.
    search = [bundle.root, site]
    for entry in sorted(os.listdir(site)) if site.is_dir() else ():  # noqa: PTH208 - hundreds, at every start
        if entry.endswith(".pth"):
            search += [site / line for line in _lines(site / entry) if line.startswith(("/", "."))]
        elif entry.lower().startswith(authors):
            tops = {line.partition(",")[0].partition("/")[0] for line in _lines(site / entry / "RECORD")}
            names |= {top for top in tops - {"__pycache__"} if top.removesuffix(".py").isidentifier()}
    return ((name, folder / name) for name in sorted(names) for folder in search)


def _lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).splitlines() if path.is_file() else []


def _files(roots: Iterable[tuple[str, Path]]) -> list[_File]:
    """List the files under each (name, path) root. This follows symlinks, as Python's imports do."""
    found: list[_File] = []
    for top, root in roots:
        if not os.access(root, os.R_OK):
            continue
        if root.is_dir():
            entries = walk_through_links(root, f"{top}/", _is_left_out)
            found += ((name, entry.path, entry.stat()) for name, entry in entries if entry.is_file())
        elif root.is_file():
            found.append((top, str(root), root.stat()))
    return found


def _is_left_out(name: str, entry: os.DirEntry[str]) -> bool:
    # Editors' backup files are not code, and the metadata only repeats the plan.
    if entry.name.startswith((".", "#")) or entry.name.endswith(("~", "__pycache__", METADATA)):
        return True
    try:
        entry.stat()
    except OSError:  # The file was just deleted, or is a broken symlink.
        return True
    return name in _HASHED_SEPARATELY or (entry.is_dir() and not os.access(entry, os.R_OK))
