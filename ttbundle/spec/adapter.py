"""Reading a model's code without running it, for its syntax errors and its imports."""

import ast
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ttbundle.spec.problems import Problem
from ttbundle.spec.schema import Spec

MAX_PARSED = 500_000
"""A larger file is not parsed, since an AST takes hundreds of times the file's size in memory."""
_NEW_IN_312 = r"""\b(r?f|fr)["']|^\s*type \w|\b(def|class) \w+\["""
"""Matches syntax that may be valid only from Python 3.12, which the bundle may have though we do not."""


def syntax_problems(spec: Spec) -> Iterator[Problem]:
    """Yield the syntax errors in the main class's file and in its imports."""
    if not (spec.adapter and spec.adapter.code):
        return
    folder, modules = Path(spec.adapter.code), [spec.adapter.main_class.partition(":")[0]]
    for module in modules:
        stem = folder / module.replace(".", "/")
        if not (file := next(filter(Path.is_file, (stem / "__init__.py", stem.with_suffix(".py"))), None)):
            continue
        try:
            tree = parse(file)
        except SyntaxError as error:
            line = error.text or ""
            if sys.version_info >= (3, 12) or not ("f-string" in error.msg or re.search(_NEW_IN_312, line)):
                yield Problem(
                    ("adapter", "code"), f"has a syntax error: {error.msg} ({file}, line {error.lineno})"
                )
        else:
            package = file.parent.relative_to(folder).parts
            modules += [name for name in dict.fromkeys(imports(tree.body, package)) if name not in modules]


def parse(file: Path) -> ast.Module:
    """Parse a file, or raise its SyntaxError. One that is too large or cannot be read counts as empty."""
    # The build or the install says what is wrong with such a file.
    with suppress(OSError, ValueError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if file.stat().st_size <= MAX_PARSED:
            return ast.parse(file.read_bytes())
    return ast.Module([], [])


def imports(nodes: Iterable[ast.AST], package: Sequence[str]) -> Iterator[str]:
    """Yield the full name of every module that these nodes of a file in `package` may import."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*package[: len(package) + 1 - node.level]] if node.level else []
            base += filter(None, [node.module])
            yield from filter(None, [".".join(base), *(".".join([*base, each.name]) for each in node.names)])
