"""Detecting a model's task from its files, before there is a server to ask."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ttbundle.runtime.base.errors import Failure
from ttbundle.runtime.base.hub import HubRef, is_commit
from ttbundle.runtime.base.hub.client import repo_info
from ttbundle.runtime.base.tables import Table, without
from ttbundle.runtime.engine.tasks import task_of
from ttbundle.runtime.targets import target_for
from ttbundle.runtime.targets.drafting import Config, Draft, Model
from ttbundle.runtime.weights.checks import read_hub_json, read_model_json
from ttbundle.runtime.weights.folders import MODEL_DIR
from ttbundle.runtime.weights.marker import read_marker
from ttbundle.runtime.weights.selection import CONFIG
from ttbundle.spec.load import LoadedSpec
from ttbundle.spec.resolve import hub_refs
from ttbundle.spec.schema import Spec

_TOKENIZER = "tokenizer_config.json"
_TEMPLATES = {"chat_template.jinja", "chat_template.json", "tekken.json"}
"""Files that give a model a chat template. With tekken.json, Mistral's own library formats the chat."""


def with_drafted_task(drafted: Draft, model: Model, weights: Table) -> Draft:
    """Add the model's task to a draft, and drop max_model_len if that task generates no text."""

    def has_template() -> bool:
        if _TEMPLATES & model.files.keys():
            return True
        if _TOKENIZER not in model.files:
            return False
        if folder := weights.get("path"):
            return bool(read_model_json(Path(folder, _TOKENIZER), folder).get("chat_template"))
        ref = HubRef(weights["repo"], weights["revision"])
        return bool(read_hub_json(ref, _TOKENIZER).get("chat_template"))

    task = task_of(model.config(), model.files, has_template)
    # vLLM finds such a model's limit better: it also reads the tokenizer's and sentence-transformers'.
    tables = without(drafted.tables, [] if task.generates else [("serve", "max_model_len")])
    return drafted._replace(tables={"task": task.name, **tables})


def with_needed_task(loaded: LoadedSpec, bundle: Path, *, ask_hub: bool) -> LoadedSpec:
    """Fill in a spec's missing task, if the model's task needs extra packages.

    A spec that pins a commit must build offline, so its config is fetched only with `ask_hub`. With no
    config, the task is guessed from the repo's name. A wrong guess affects only which packages are installed.
    """
    spec = loaded.spec
    if not (spec.task or loaded.in_catalog or target_for(spec.target.kind).takes("adapter")):
        with suppress(Failure):  # On failure, the server detects the task and says what to add to the spec.
            task = task_of(_config_of(spec, bundle, ask_hub), (), lambda: False)
            if task.requirements:
                return replace(loaded, spec=Spec.model_validate(spec.written() | {"task": task.name}))
    return loaded


def _config_of(spec: Spec, bundle: Path, ask_hub: bool) -> Config:
    if folder := spec.weights.path:
        return dict(read_model_json(Path(folder, CONFIG), folder))
    ref, marker = hub_refs(spec)[0], read_marker(bundle / MODEL_DIR)
    fetched = marker and CONFIG in marker.files and marker.files[CONFIG].hub
    if fetched and fetched.repo == ref.repo:
        return dict(read_model_json(bundle / MODEL_DIR / CONFIG, bundle))
    if ask_hub or not is_commit(ref.revision):
        repo_info(ref, retry=False)  # Fails fast when offline, where the download would be slow to give up.
        return dict(read_hub_json(ref, CONFIG))
    return {"architectures": [ref.repo]}
