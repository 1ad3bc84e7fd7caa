"""A configuration for llama-swap, which puts several bundles behind one URL and starts each on demand."""

import json
import shlex
from collections.abc import Sequence

import yaml

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.engine.arguments import last_value
from ttbundle.runtime.engine.exposure import KEY
from ttbundle.runtime.launch.options import parse_options
from ttbundle.ship.export.service import START_TIMEOUT, Export, Service, require_utf8, service_of

_ADDRESS = "127.0.0.1"
_ITS_OWN = ("--host", "--port", "--ssl-certfile")
_RENAME = "Give the spec another serve.served_model_name, or the adapter another name under [lora]."
_REQUESTS_AT_ONCE = 1024
"""llama-swap rejects requests beyond ten at once by default, but vLLM can queue them itself."""


def configuration(bundles: Sequence[Bundle], args: Sequence[str]) -> Export:
    """Return llama-swap's YAML for these bundles, each started with run.sh's `args`."""
    options = parse_options(args, {})
    if flag := next((flag for flag in _ITS_OWN if last_value(options.vllm_args, flag)), None):
        raise BadUsage(
            f"llama-swap chooses how it reaches each server, so {flag} cannot be given",
            "Leave it out. llama-swap has options of its own for its address and for TLS.",
        )
    services = [service_of(bundle, [*args, "--host", _ADDRESS]) for bundle in bundles]
    owners: dict[str, Bundle] = {}
    for service in services:
        for name in (service.model, *service.bundle.plan.lora):
            if "${" in name or not name.isprintable() or not name.strip():
                raise BadUsage(f"llama-swap cannot call a model {name!r}", _RENAME)
            if name in owners:
                raise BadUsage(f"{owners[name].root} and {service.bundle.root} both serve {name}", _RENAME)
            owners[name] = service.bundle
    lines = [
        "# Made by `ttbundle export llama-swap`. Run: llama-swap -config FILE -listen 127.0.0.1:8080",
        "# A first start may fetch the weights, and then boot cold.",
        f"healthCheckTimeout: {START_TIMEOUT}",
        "# A LoRA adapter is an alias of its model, and its name reaches vLLM unchanged.",
        "includeAliasesInList: true",
    ]
    notes = [note for service in services for note in service.not_installed]
    if not options.no_auth:
        lines += [
            "# llama-swap listens on every interface unless told otherwise. The servers inherit its key.",
            f'apiKeys: ["${{env.{KEY}}}"]',
        ]
        notes.append(f"Start llama-swap with {KEY} set, or export again with `-- --no-auth`.")
    lines += ["models:", *(line for service in services for line in _model(service))]
    return Export("\n".join(lines) + "\n", notes)


def _model(service: Service) -> list[str]:
    words = ["/bin/bash", str(service.bundle.root / "run.sh"), *service.options.words]
    require_utf8(words)
    return [
        f"  {_quoted(service.model)}:",
        f"    aliases: {json.dumps([*service.bundle.plan.lora])}",
        f"    cmd: {_quoted(' '.join(map(_word, words)) + ' --port ${PORT}')}",
        f'    proxy: "http://{_ADDRESS}:${{PORT}}"',
        "    checkEndpoint: /health",
        "    # A kill before the engine has closed its chips can leave them needing a reset.",
        f"    unloadTimeout: {service.stop_timeout}",
        f"    concurrencyLimit: {_REQUESTS_AT_ONCE}",
    ]


def _word(text: str) -> str:
    """Quote one argument. llama-swap expands ${...}, and edits lines with # or \\, before it sees quotes."""
    return shlex.quote(text).replace("${", "$''{").replace("\n", "''\n''")


def _quoted(text: str) -> str:
    return str(yaml.safe_dump(text, default_style='"', width=1 << 20)).strip()
