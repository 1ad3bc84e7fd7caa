"""Making a wheel of a folder of Python code that has no build files, such as tt-metal's `models`."""

import ast
import re
import sys
from collections.abc import Callable, Collection, Iterable
from functools import cache
from pathlib import Path

from ttbundle.recipe.from_source.files import SourceTree, write_wheel
from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.packages.names import FOLDER_PACKAGES, metadata_text, name_of
from ttbundle.runtime.targets import TARGETS
from ttbundle.spec import adapter

_TEST = re.compile(r"(^|/)(tests?/|(test_[^/]*|conftest)\.py$)")
_ENTRY_POINT = re.compile(r"vllm[^/]*\.py$")
_IN_EVERY_BUNDLE = ("torch", "torchvision", "vllm")
_SAME_NAME = """
    accelerate blobfile click datasets diffusers einops ftfy huggingface_hub jinja2 librosa loguru matplotlib
    networkx numpy packaging pandas psutil pydantic pytest pytz qwen_vl_utils regex requests rich safetensors
    scipy sentencepiece soundfile tabulate termcolor tiktoken timm tokenizers tqdm transformers
    typing_extensions
"""
_DISTRIBUTIONS = {module: name_of(module) for module in _SAME_NAME.split()} | {
    "PIL": "pillow",
    "cv2": "opencv-python-headless",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
"""The index package for each known module. Others are not guessed, since anyone could squat their names."""


def contents(name: str | None, tree: SourceTree) -> tuple[dict[str, Path], list[str]]:
    """Return the wheel's files (code, data, and tests that the code imports) and its requirements."""
    package = tree.folder.name
    files = {f"{package}/{file}": path for file, path in tree.files.items()}
    code = [file for file in files if file.endswith(".py") and not _TEST.search(file.partition("/")[2])]
    if not code or not package.isidentifier():
        raise BadUsage(
            f"{tree.shown} has no wheel{f' of {name}' if name else ''}, no pyproject.toml or setup.py, "
            "and is not a Python package",
            "Name a wheel, an sdist, a project, or the folder that is imported, such as tt-metal's models.",
        )
    imports = cache(lambda file: _imports(file, files[file]))
    imported = _reached(code, files, imports)
    kept = {
        file: path
        for file, path in files.items()
        if file in imported or not _TEST.search(file.partition("/")[2])
    }
    # A collection of models imports far more than serving needs, so start from its vllm*.py files, if any.
    served = _reached([file for file in code if _ENTRY_POINT.search(file)] or code, files, imports)
    modules = {module.partition(".")[0] for file in served for module in imports(file)}
    modules -= {package, *sys.stdlib_module_names, *_IN_EVERY_BUNDLE}
    modules -= {module for target in TARGETS.values() for module in target.stack.modules}
    if unknown := ", ".join(sorted(modules - _DISTRIBUTIONS.keys())):
        say(
            f"Parts of {package} also import {unknown}. "
            "If your model uses those, add them to packages.requirements."
        )
    return kept, sorted(_DISTRIBUTIONS[module] for module in modules & _DISTRIBUTIONS.keys())


def build(name: str | None, tree: SourceTree, scratch: Path, output: Path) -> None:
    """Write the folder's wheel into `output`."""
    say(f"Building a wheel from {tree.shown}")
    package, (kept, requires) = tree.folder.name, contents(name, tree)
    name = name or FOLDER_PACKAGES.get(package) or name_of(package.strip("_"))
    version = f"0+h{tree.sha256[:12]}"
    stem = f"{name.replace('-', '_')}-{version}"
    about = "Wheel-Version: 1.0\nGenerator: ttbundle\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    for file, text in {"METADATA": metadata_text(name, version, requires), "WHEEL": about}.items():
        (scratch / file).write_text(text)
        kept[f"{stem}.dist-info/{file}"] = scratch / file
    write_wheel(output / f"{stem}-py3-none-any.whl", kept, tree.shown)


def _reached(start: Iterable[str], files: Collection[str], imports: Callable[[str], set[str]]) -> set[str]:
    """Return the files that `start` imports, directly or not, with `start` itself."""
    reached, waiting = set(), list(start)
    while waiting:
        if (file := waiting.pop()) in files and file not in reached:
            reached.add(file)
            waiting += [f"{parent}/__init__.py" for parent in Path(file).parents]
            paths = (module.replace(".", "/") for module in imports(file))
            waiting += [path + ending for path in paths for ending in (".py", "/__init__.py")]
    return reached


def _imports(file: str, path: Path) -> set[str]:
    """Return the full name of every module that a file may import, also from inside a function."""
    try:
        return set(adapter.imports(ast.walk(adapter.parse(path)), Path(file).parent.parts))
    except SyntaxError:
        return set()  # Python reports it, with its place, if serving ever imports this file.
