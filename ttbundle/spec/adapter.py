"""Finding syntax errors in an adapter, without running it."""

from __future__ import annotations

import ast
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.bundle.code import code_in
from ttbundle.spec.problems import Problem
from ttbundle.spec.schema import Spec

MAX_PARSED = 500_000
"""A larger file is left to the install, since parsing takes hundreds of times its size in memory."""
_NEW_IN_312 = r"""\b(r?f|fr)["']|^\s*type \w|\b(def|class) \w+\["""
"""The bundle's Python may take such a line though an older one does not, so the install must judge it."""


def syntax_problems(spec: Spec) -> Iterator[Problem]:
    """Yield what no build would take, and syntax errors in the main class's file and in its imports."""
    if not (spec.adapter and spec.adapter.code):
        return
    folder, modules = Path(spec.adapter.code), [spec.adapter.main_class.partition(":")[0]]
    try:
        if folder.is_dir():
            code_in(folder)
    except BadUsage as refusal:
        yield Problem(("adapter", "code"), f"cannot be shipped: {refusal.message}. {refusal.hint}")
    for module in modules:
        stem = folder / module.replace(".", "/")
        if not (file := next(filter(Path.is_file, (stem / "__init__.py", stem.with_suffix(".py"))), None)):
            continue
        if file.stat().st_size > MAX_PARSED:
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(file.read_bytes())
        except SyntaxError as error:
            line = error.text or ""
            if sys.version_info >= (3, 12) or not ("f-string" in error.msg or re.search(_NEW_IN_312, line)):
                yield Problem(
                    ("adapter", "code"), f"has a syntax error: {error.msg} ({file}, line {error.lineno})"
                )
        except (OSError, ValueError, RecursionError, MemoryError):
            continue  # The build or the install says what is wrong with such a file.
        else:
            package = file.parent.relative_to(folder).parts
            modules += [name for name in dict.fromkeys(_imports(tree, package)) if name not in modules]


def _imports(tree: ast.Module, package: tuple[str, ...]) -> Iterator[str]:
    for node in tree.body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*package[: len(package) + 1 - node.level]] if node.level else []
            base += filter(None, [node.module])
            yield from filter(None, [".".join(base), *(".".join([*base, each.name]) for each in node.names)])
