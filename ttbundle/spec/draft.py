"""Drafting a spec for a model. The targets are tried in order, and the first that can serve it is used."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ttbundle.runtime.base.console import say
from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.files import write_atomic
from ttbundle.runtime.base.tables import Table, merged
from ttbundle.runtime.targets import TARGETS, kinds_taking
from ttbundle.runtime.targets.drafting import Draft, DraftOptions, Model, Unsuitable
from ttbundle.runtime.targets.interface import Target
from ttbundle.spec.load import LoadedSpec, load_spec, names_a_model
from ttbundle.spec.model import named_repo, read_model
from ttbundle.spec.problems import InvalidSpec, near_miss
from ttbundle.spec.resolve import dump_toml
from ttbundle.spec.rules import checked
from ttbundle.spec.task import with_drafted_task
from ttbundle.spec.values import folder_name


class Choice(NamedTuple):
    """The hardware that `--target` and `--mesh` ask for. With neither, the host decides."""

    target: str | None = None
    mesh: str | None = None


def init_spec(
    source: str, output: Path | None, name: str | None, choice: Choice, environ: Mapping[str, str]
) -> Path:
    """Write a draft, by default to `<name>.toml`, and return where."""
    model, weights = read_model(source)
    target, drafted = choose(model, choice, DraftOptions(environ))
    if name is None:
        name = safe_name(model.name.rpartition("/")[2])
        if _is_same_folder(name, source):
            name = f"{safe_name(name[:56])}-{target.suffix}"
    output = output or Path(f"{name}.toml")
    _write(output, name, model, weights, target, drafted)
    return output


def spec_to_serve(source: str, choice: Choice, environ: Mapping[str, str]) -> LoadedSpec:
    """Load the spec for `serve`'s argument. For a model, reuse its earlier draft, or write a new one."""
    if not names_a_model(source):
        loaded = load_spec(source)
        if any(choice):
            raise BadUsage(
                f"{source} is a spec already, so --target and --mesh have nothing to draft",
                "Change its [target], or give them with the model's name.",
            )
        return loaded
    ref = None if os.path.isdir(source) else named_repo(source)  # noqa: PTH112
    revision = ref.revision[:12] if ref and ref.revision != "main" else None
    stem = ref.repo.partition("/")[2] if ref else folder_name(Path(source).resolve())
    name = safe_name("-".join(filter(None, [stem[:38], revision, choice.mesh or choice.target])))
    name = f"{name}-bundle" if _is_same_folder(name, source) else name
    path = Path(f"{name}.toml")
    if os.path.lexists(path):
        loaded = load_spec(str(path))
        weights = loaded.spec.weights
        same_repo = ref and (weights.repo or "").lower() == ref.repo.lower()
        if not (same_repo or (weights.path and _is_same_folder(weights.path, source))):
            raise BadUsage(
                f"{path} is here already, and is for {weights.repo or weights.path}",
                "Serve from another folder, or draft this model under another name with `ttbundle init`.",
            )
        if choice.target not in (None, loaded.spec.target.kind):
            raise BadUsage(f"{path} is here already, and is not for {choice.target}", "Move it away.")
        say(f"Using {path} as it is. Delete it to draft again.")
        return loaded
    model, tables = read_model(source)
    target, drafted = choose(model, choice, DraftOptions(environ, to_serve=True))
    model.config()  # A gated model is refused here, before anything is written or installed.
    _write(path, name, model, tables, target, drafted)
    say(f"Wrote {path}. The same command serves it again, with any changes that you make there.")
    return load_spec(str(path))


def choose(model: Model, choice: Choice, options: DraftOptions) -> tuple[Target, Draft]:
    """Return the first target that can serve the model, and a draft that says why no earlier one can."""
    kinds = _kinds(choice)
    options = options._replace(keys={"mesh": choice.mesh} if choice.mesh else {}, named=any(choice))
    refusals: list[Unsuitable] = []
    for target in sorted((TARGETS[kind] for kind in kinds), key=lambda target: target.preference):
        try:
            drafted = target.draft(model, options)
        except Unsuitable as refusal:
            refusals.append(refusal)
            continue
        if reasons := "; ".join(refusal.message for refusal in refusals):
            drafted = drafted._replace(about=f"{drafted.about}\nThat is because {reasons}.")
        return target, drafted
    raise Unsuitable("\n".join(each.message for each in refusals), "\n".join(each.hint for each in refusals))


def _kinds(choice: Choice) -> list[str]:
    kinds = kinds_taking("target.mesh") if choice.mesh else list(TARGETS)
    if not choice.target:
        return kinds
    if choice.target not in TARGETS:
        hint = near_miss(choice.target, TARGETS)
        raise BadUsage(f"{choice.target!r} is not a target{hint}", f"Choose one of: {', '.join(TARGETS)}.")
    if choice.target not in kinds:
        raise BadUsage(f"the target {choice.target} has no mesh", "Leave out --mesh or --target.")
    return [choice.target]


def spec_text(name: str, weights: Table, target: Target, drafted: Draft) -> str:
    """Return a draft as the text of a spec that passes `check`."""
    weights = {key: value for key, value in weights.items() if value}
    data = merged({"name": name, "weights": weights, "target": {"kind": target.kind}}, drafted.tables)
    if problems := checked(data)[1]:
        raise InvalidSpec(problems)
    # These lines may include a folder's name, and a TOML comment cannot contain control characters.
    lines = ("".join(filter(str.isprintable, line)) for line in drafted.about.split("\n"))
    return "".join(f"# {line}\n" for line in lines) + dump_toml(data) + drafted.comments


def _write(path: Path, name: str, model: Model, weights: Table, target: Target, drafted: Draft) -> None:
    if os.path.lexists(path):
        raise BadUsage(f"{path} already exists", "Choose another file with -o.")
    if not target.takes("adapter"):  # An adapter's code sets the model's task and limits itself.
        drafted = with_drafted_task(drafted, model, weights)
    if "path" in weights:
        weights = weights | {"path": os.path.relpath(weights["path"], path.resolve().parent)}
    write_atomic(path, spec_text(name, weights, target, drafted).encode())
    say(drafted.about)


def _is_same_folder(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def safe_name(text: str) -> str:
    """Turn any text into a valid name for a spec."""
    return re.sub(r"[^a-z0-9._]+", "-", text.lower()).strip("-._")[:64].rstrip("-._") or "model"
