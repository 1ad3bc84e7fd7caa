"""Finding the plugin's calls on a model in its source, and checking that a model's class accepts them.

Refusing code that works is worse than missing a fault, so anything that cannot be analysed for sure passes.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_INSTANCE = r"(self|(self\.)?(model_)?runner)\.model"
_MODEL = rf"{_INSTANCE}|model_(class|cls)"
"""Matches the expressions that the plugin's code uses for the model and its class."""
_FACTORY = "initialize_vllm_model"


class Call(NamedTuple):
    """A call of one of the model's methods."""

    method: str
    on_instance: bool
    positional: int
    always: frozenset[str]
    """The keywords that are always passed."""
    ever: frozenset[str] | None
    """The keywords that may be passed, or None if they cannot be determined."""
    optional: bool
    """Whether the plugin copes with a model that lacks the method."""
    unless: frozenset[str]
    """The attributes that the plugin looks for first. A model that has one may never get this call."""
    place: str


def plugin_calls(folder: Path) -> list[Call]:
    """Return the calls in the package at `folder`, except those that depend on a request or a setting."""
    return [
        call
        for path in sorted(folder.rglob("*.py"))
        for function in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(function, ast.FunctionDef)
        for call in _calls_in(function, str(path.relative_to(folder.parent)))
    ]


def _asked_for(node: ast.AST) -> str | None:
    """Return the name in `hasattr(model, "name")` or `getattr(model, "name", ...)`."""
    match node:
        case ast.Call(ast.Name("hasattr" | "getattr"), [model, ast.Constant(str(name)), *_]):
            return name if re.fullmatch(_MODEL, ast.unparse(model)) else None
    return None


def _sure_nodes(nodes: list[ast.stmt], excused: bool = False) -> Iterator[tuple[ast.AST, bool]]:
    """Yield the expressions that always run, each with whether a missing method is tolerated there."""
    for node in nodes:
        if isinstance(node, ast.Try):
            if all(each.type and ast.unparse(each.type) == "AttributeError" for each in node.handlers):
                yield from _sure_nodes(node.body, excused or bool(node.handlers))
        elif isinstance(node, ast.With) and "suppress" not in ast.unparse(node.items[0]):
            yield from _sure_nodes(node.body, excused)
        elif isinstance(node, ast.If) and _asked_for(node.test):
            sure = _sure_nodes(node.body, True)
            yield from (each for each in sure if _method_of(each[0]) == _asked_for(node.test))
        elif isinstance(node, ast.Expr | ast.Assign | ast.AnnAssign | ast.Return) and node.value:
            yield node.value, excused


def _method_of(node: ast.AST) -> str | None:
    match node:
        case ast.Call(ast.Attribute(model, method)) if re.fullmatch(_MODEL, ast.unparse(model)):
            return method
    return None


def _calls_in(function: ast.FunctionDef, file: str) -> Iterator[Call]:
    for node, excused in _sure_nodes(function.body):
        if not (isinstance(node, ast.Call) and (method := _method_of(node))):
            continue
        if any(isinstance(argument, ast.Starred) for argument in node.args):
            continue
        earlier = (each for each in ast.walk(function) if getattr(each, "lineno", 0) <= node.lineno)
        asked = {name for each in earlier if (name := _asked_for(each))}
        keys = [
            ({each.arg}, {each.arg}) if each.arg else _keys(each.value, function) for each in node.keywords
        ]
        known = [ever for _, ever in keys if ever is not None]
        yield Call(
            method=method,
            on_instance=bool(re.match(_INSTANCE, ast.unparse(node.func))),
            positional=len(node.args),
            always=frozenset(name for always, _ in keys for name in always),
            ever=frozenset().union(*known) if len(known) == len(keys) else None,
            optional=excused or method in asked,
            unless=frozenset(asked - {method}),
            place=f"{file}, line {node.lineno}",
        )


def _literal_keys(node: ast.AST | None) -> set[str] | None:
    if isinstance(node, ast.Dict):
        keys = [getattr(key, "value", None) for key in node.keys]
    elif isinstance(node, ast.Call) and ast.unparse(node.func) == "dict" and not node.args:
        keys = [keyword.arg for keyword in node.keywords]
    else:
        return None
    return set(map(str, keys)) if all(isinstance(key, str) for key in keys) else None


def _keys(unpacked: ast.expr, function: ast.FunctionDef) -> tuple[set[str], set[str] | None]:
    """Return the keys that the local dictionary in `**unpacked` always has, and those that it may have."""
    name, literals, added, grows = ast.unparse(unpacked), [], set(), False
    for parent in ast.walk(function):
        for child in ast.iter_child_nodes(parent):
            if getattr(child, "id", None) != name and not (isinstance(child, ast.arg) and child.arg == name):
                continue
            match parent:
                case ast.keyword(None):
                    pass
                case ast.Assign() | ast.AnnAssign() if (keys := _literal_keys(parent.value)) is not None:
                    literals.append(keys)
                case ast.Subscript(_, ast.Constant(str(key)), ast.Store() | ast.Load()):
                    added.add(key)
                case ast.Attribute(_, "update" | "setdefault"):
                    grows = True
                case _:
                    return set(), None
    if not literals:
        return set(), None
    return set.intersection(*literals), None if grows else added.union(*literals)


def mismatches(model: type, calls: list[Call]) -> list[str]:
    """Return a sentence for each way in which one of `calls` would fail on the class `model`."""
    found: dict[str, str] = {}
    for call in calls:
        if any(hasattr(model, name) for name in call.unless):
            continue
        if not call.on_instance or _instances_are_plain(model, call.method):
            for fault in _faults(model, call):
                found.setdefault(f"{model.__name__}.{call.method} {fault}", call.place)
    return [f"{fault} ({place})" for fault, place in found.items()]


def _instances_are_plain(model: type, method: str) -> bool:
    """Return whether the plugin is sure to get an instance of this class that does not replace `method`."""
    try:
        factory = ast.parse(textwrap.dedent(inspect.getsource(getattr(model, _FACTORY))))
        own = [
            each for each in model.__mro__ if not each.__module__.startswith(("builtins", "typing", "torch."))
        ]
        source = "".join(map(inspect.getsource, own))
    except (AttributeError, OSError, SyntaxError, TypeError):
        return False
    if re.search(rf"__getattr|__new__|setattr\(|\.{method} *=[^=]", source):
        return False
    nodes = list(ast.walk(factory))
    results = [node.value for node in nodes if isinstance(node, ast.Return)]
    names = {each.id for each in results if isinstance(each, ast.Name)}
    assigned = [
        node.value for node in nodes if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in names
    ]
    made = [*assigned, *(each for each in results if not isinstance(each, ast.Name))]
    return len(assigned) >= len(names) and all(
        isinstance(each, ast.Call) and ast.unparse(each.func) in ("cls", model.__name__) for each in made
    )


def _faults(model: type, call: Call) -> Iterator[str]:
    method = inspect.getattr_static(model, call.method, None)
    if not hasattr(model, call.method) and not call.optional:
        yield "is missing, and the plugin calls it"
    if not (inspect.isfunction(method) or isinstance(method, classmethod | staticmethod)):
        return
    with suppress(TypeError, ValueError):
        # A decorator may add or drop arguments, so use the wrapper's signature, not the wrapped function's.
        parameters = list(
            inspect.signature(getattr(model, call.method), follow_wrapped=False).parameters.values()
        )
        bound = call.positional + (call.on_instance and inspect.isfunction(method))
        kinds = {each.kind for each in parameters}
        by_place = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        rest = [*by_place[bound:], *(each for each in parameters if each.kind == each.KEYWORD_ONLY)]
        if bound > len(by_place) and inspect.Parameter.VAR_POSITIONAL not in kinds:
            yield f"does not take the {call.positional} positional arguments that the plugin passes"
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            for name in sorted(call.always - {each.name for each in rest}):
                yield f"does not take `{name}`, which the plugin passes"
        for each in rest:
            if each.default is each.empty and call.ever is not None and each.name not in call.ever:
                yield f"wants `{each.name}`, which the plugin does not pass"
