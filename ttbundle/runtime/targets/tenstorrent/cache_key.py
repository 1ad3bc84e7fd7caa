"""The names of the caches: each is a digest of all that shapes it, and of nothing else."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.files import json_bytes, read_versioned, write_atomic
from ttbundle.runtime.base.hashes import digest_of, sha256_file
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.bundle.lockfile import Lock
from ttbundle.runtime.targets.interface import Launch
from ttbundle.runtime.targets.tenstorrent import sfpi
from ttbundle.runtime.targets.tenstorrent.settings import SIZES, Settings

_KEY_LENGTH = 16
_DEVICE_ONLY = (
    "enable_model_warmup",
    "fabric_config",
    "fabric_reliability_mode",
    "l1_small_size",
    "sample_on_device_mode",
    "trace_mode",
    "trace_region_size",
    "worker_l1_size",
)
"""[target.config] keys that set the device up. They reach no tensor, and ttnn keys each kernel on them."""
_QUIET = re.compile(
    r"(VLLM_LOGGING|VLLM_LOG|LOGURU|TT_LOGGER|TT_METAL_LOGGER|TT_METAL_LOG|TQDM)_\w+|TT_METAL_INSPECTOR\w*"
    r"|\w+_(LOG_?LEVEL|VERBOSITY|NUM_THREADS|TIMEOUT(_S|_MS|_SECS?|_SECONDS)?)"
    r"|VLLM_CONFIGURE_LOGGING|TORCH_LOGS|PYTHON(WARNINGS|FAULTHANDLER)|NO_COLOR|TOKENIZERS_PARALLELISM"
)
"""Variables that only log, time out or count threads. A bare LOG in a name could be a logarithm."""
_TT_METAL_MODELS = "models"
"""The package that tt-metal's own models are in. An adapter may import it under any name of its own."""
_TTNN_LIBRARIES = ("ttnn/build", "ttnn.libs")
_TTNN_KERNELS = ("ttnn/runtime", "ttnn/tt_metal", "ttnn/ttnn")
_READ_APART = (*_TTNN_LIBRARIES, *_TTNN_KERNELS, "ttnn/tt_metal/pre-compiled")
"""A walk enters these only if it starts there. The last is firmware, large and never edited."""
_KERNEL_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".inc", ".inl", ".tpp", ".S", ".ld")
_NOT_THE_MODEL = ("ttnn", "vllm", "vllm-tt-plugin")

_File = tuple[str, str, os.stat_result]
"""A name that is the same wherever the bundle lies, the path, and the status."""


def key_of(value: object) -> str:
    """Return a short digest, fit to name a cache."""
    return digest_of(value)[:_KEY_LENGTH]


def tensor_key(launch: Launch, *, remember: bool = False) -> str:
    """Return the name of a launch's tensor cache. With `remember`, keep the code's digests for next time."""
    settings: Settings = launch.settings
    bundle, profile = launch.bundle, settings.profile
    return key_of(
        {
            "weights": [launch.weights.weights_id, bundle.plan.weights.model_name],
            "drafter": profile.drafter and asdict(profile.drafter) | {"weights": launch.weights.drafter_id},
            "adapter": bundle.plan.adapter and asdict(bundle.plan.adapter),
            "ttnn": _ttnn(bundle, remember),
            # Whatever the code becomes, a kept cache stays with the one bundle.
            "code": str(bundle.root) if settings.keep_tensors else _code(bundle, remember),
            "hardware": [*_hardware(settings), settings.mesh.name],
            "switches": _switches(profile.env),
            "config": {key: value for key, value in profile.config.items() if key not in _DEVICE_ONLY},
            "arguments": settings.shaping,
            "sizes": [profile.serve.get(key) for key in SIZES],
        }
    )


def kernel_key(launch: Launch, *, remember: bool = False) -> str:
    """Return the name of a launch's kernel cache. `remember` is as for `tensor_key`."""
    bundle, settings = launch.bundle, launch.settings
    release = sfpi.wanted(bundle.site_packages / "ttnn")
    return key_of(
        {
            "ttnn": _ttnn(bundle, remember),
            "sfpi": release and release.version,
            "hardware": _hardware(settings),
            # ttnn's own key misses some of these, such as those for map files and the search path.
            "switches": _switches(settings.profile.env, "TT_METAL_"),
        }
    )


def kernel_sources_digest(bundle: Bundle, *, remember: bool = False) -> list[str]:
    """Return digests of all that a server could compile: ttnn's kernels, and those of the model's code."""
    adapter, installed = (
        [file for file in files if file[0].endswith(_KERNEL_SUFFIXES)]
        for files in (_adapter(bundle), _files(_roots(bundle)))
    )
    return [
        _digest(bundle, "ttnn-kernels", _files(_in_site(bundle, _TTNN_KERNELS)), remember),
        _digest(bundle, "model-kernels", installed, remember),
        _content(adapter),
    ]


def remember_digests(bundle: Bundle) -> None:
    """Read the installed code now, so that a start need not."""
    _ttnn(bundle, True)
    _code(bundle, True)
    kernel_sources_digest(bundle, remember=True)


def _hardware(settings: Settings) -> list[object]:
    """Tell apart the kinds of hardware that may share neither cache."""
    return [settings.arch, "simulator" if settings.simulator else settings.mock]


def _switches(env: Mapping[str, str], prefix: str = "") -> dict[str, str]:
    return {name: env[name] for name in env if name.startswith(prefix) and not _QUIET.fullmatch(name)}


def _ttnn(bundle: Bundle, remember: bool) -> list[str]:
    wheels = [package.sha256 for package in bundle.lock.packages if package.name == "ttnn"]
    return [*wheels, _digest(bundle, "ttnn", _files(_in_site(bundle, _TTNN_LIBRARIES)), remember)]


def _code(bundle: Bundle, remember: bool) -> list[str]:
    """Identify the model's code as it lies on disk, since people edit it there."""
    installed = _digest(bundle, "code", _files(_roots(bundle)), remember)
    return [*_packages(bundle.lock), installed, _content(_adapter(bundle))]


def _packages(lock: Lock) -> list[str]:
    """Return the hashes of the packages asked for by name, as any of them may hold the model's code."""
    asked = re.findall(r"[\w-]+", re.sub(r"[_.]", "-", " ".join(lock.request.requirements).lower()))
    named = [package for package in lock.packages if package.name in asked]
    return sorted({package.sha256 for package in (*named, *lock.wheels)})


def _digest(bundle: Bundle, subject: str, files: list[_File], remember: bool) -> str:
    """Digest some files, which are read only if one has been touched since the digest was last remembered."""
    memo = f".cache/{subject}-digest.json"
    seen = digest_of([(name, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for name, _, each in files])
    for folder in (bundle.state, bundle.root):
        with suppress(OSError, Failure, KeyError):
            return str(read_versioned(folder / memo, 1, "")[seen])
    digest = _content(files)
    if remember:
        with suppress(OSError):
            write_atomic(bundle.state / memo, json_bytes({"format": 1, seen: digest}))
    return digest


def _content(files: Iterable[_File]) -> str:
    return digest_of([(name, sha256_file(path)) for name, path, _ in files if os.access(path, os.R_OK)])


def _files(roots: Iterable[tuple[str, Path]]) -> list[_File]:
    return [file for name, path in roots for file in _walk(name, str(path), ())]


def _in_site(bundle: Bundle, names: Iterable[str]) -> list[tuple[str, Path]]:
    return [(name, bundle.site_packages / name) for name in names]


def _adapter(bundle: Bundle) -> list[_File]:
    """List the adapter's files. Each start copies them, so their times say nothing."""
    folders = {
        # A bundle's name shapes nothing.
        "." if folder.name == bundle.plan.name else f"./{folder.name}": folder
        for folder in bundle.code.glob("vllm_models/*/")
    }
    return _files(sorted(folders.items()))


def _roots(bundle: Bundle) -> Iterator[tuple[str, Path]]:
    """Yield each place, beside the adapter, from which the server may import the model's code."""
    site = bundle.site_packages
    entries = sorted(os.listdir(site)) if site.is_dir() else []  # noqa: PTH208 - hundreds, at every start
    # The server also imports from the bundle's root, and from a checkout that `pip install -e` has named.
    search = [bundle.root, site]
    for name in (name for name in entries if name.endswith(".pth")):
        search += [site / line for line in _lines(site / name) if line.startswith(("/", "."))]
    adapter = bundle.plan.adapter
    package = re.split(r"[.:]", adapter.main_class)[0] if adapter else _TT_METAL_MODELS
    for name in sorted({"ttnn", _TT_METAL_MODELS, package, f"{package}.py", *_from_wheels(bundle, entries)}):
        yield from ((name, folder / name) for folder in search)


def _from_wheels(bundle: Bundle, entries: list[str]) -> set[str]:
    """The top-level names that the author's wheels have installed."""
    prefixes = tuple(
        f"{package.name.replace('-', '_')}-"
        for package in bundle.lock.wheels
        if package.name not in _NOT_THE_MODEL
    )
    names = {
        line.partition(",")[0].partition("/")[0]
        for entry in entries
        if entry.lower().startswith(prefixes)
        for line in _lines(bundle.site_packages / entry / "RECORD")
    }
    return {name for name in names if name.removesuffix(".py").isidentifier() and name != "__pycache__"}


def _lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).splitlines() if path.is_file() else []


def _walk(name: str, path: str, above: tuple[tuple[int, int], ...]) -> Iterator[_File]:
    """Yield the code files at `path`. Unlike `tree.walk`, this follows links, as Python's imports do."""
    try:
        status = os.stat(path)  # noqa: PTH116 - thousands, at every start
        place = (status.st_dev, status.st_ino)
        entries = os.listdir(path) if stat.S_ISDIR(status.st_mode) and place not in above else []  # noqa: PTH208
    except OSError:
        return
    if stat.S_ISREG(status.st_mode):
        yield name, path, status
    for entry in sorted(entries):
        # Editors' backup files are not code, and the metadata only repeats the plan.
        stray = entry.startswith((".", "#")) or entry.endswith(("~", "__pycache__", "vllm_metadata.json"))
        if not stray and f"{name}/{entry}" not in _READ_APART:
            yield from _walk(f"{name}/{entry}", f"{path}/{entry}", (*above, place))
