"""Manifests for the image that `export container` describes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.bundle import LOCAL_WEIGHTS, Bundle
from ttbundle.runtime.engine.exposure import KEY
from ttbundle.ship.export import container
from ttbundle.ship.export.service import START_TIMEOUT, Export, Service

_CLAIM = "cards"
_PERIOD = 10
_LEAVING_SECONDS = 5
"""How long a pod goes on serving while the cluster stops sending it requests."""

Object = dict[str, Any]


@dataclass(frozen=True)
class Pods:
    """The options of `export kubernetes`."""

    image: str
    replicas: int
    storage: str
    memory: str
    hugepages: bool


def manifests(bundle: Bundle, args: Sequence[str], pods: Pods) -> Export:
    """Return the YAML of a StatefulSet, its Service and any claim on devices."""
    service = container.contained_service(bundle, args)
    name, port = service.name, service.exposure.port
    labels = {"app.kubernetes.io/name": "ttbundle", "app.kubernetes.io/instance": name}
    storage = {"requests": {"storage": _size("--storage", pods.storage)}}
    state = {"accessModes": ["ReadWriteOnce"], "resources": storage}
    # A StatefulSet gives each replica its own volume. File locks do not work on some shared volumes.
    replicas = {
        "serviceName": name,
        "replicas": pods.replicas,
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": _pod(service, pods)},
        "volumeClaimTemplates": [{"metadata": {"name": "state"}, "spec": state}],
    }
    ports = [{"name": "api", "port": port, "targetPort": "api"}]
    objects: list[tuple[str, str, Object]] = [
        ("apps/v1", "StatefulSet", replicas),
        ("v1", "Service", {"selector": labels, "ports": ports}),
    ]
    if (needs := service.needs) and needs.claim:
        objects.insert(0, ("resource.k8s.io/v1", "ResourceClaimTemplate", {"spec": {"devices": needs.claim}}))
    documents = [
        {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels}, "spec": spec}
        for version, kind, spec in objects
    ]
    text = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1 << 20)
    return Export(f"# Made by `ttbundle export kubernetes`.\n{text}", _notes(service))


def _pod(service: Service, pods: Pods) -> Object:
    volumes: list[tuple[str, Object]] = [("/tmp", {"name": "tmp", "emptyDir": {}})]
    devices: Object = {}
    if service.needs and service.needs.host_ipc:
        devices["hostIPC"] = True
    else:
        volumes.append(("/dev/shm", {"name": "shm", "emptyDir": {"medium": "Memory"}}))
    if service.needs and service.needs.claim:
        devices["resourceClaims"] = [{"name": _CLAIM, "resourceClaimTemplateName": service.name}]
    if service.bundle.plan.weights.hub is None:
        claim = {"claimName": f"{service.name}-weights", "readOnly": True}
        volumes.append((container.WEIGHTS, {"name": "weights", "persistentVolumeClaim": claim}))
    mounts = [{"name": volume["name"], "mountPath": path} for path, volume in volumes]
    mounts.append({"name": "state", "mountPath": container.STATE})
    return {
        "automountServiceAccountToken": False,
        # A Service named vllm or tt-... would set variables that look like the server's.
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": service.stop_timeout + _LEAVING_SECONDS,
        "nodeSelector": {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"},
        "securityContext": {
            "runAsNonRoot": True,
            **dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), container.UID),
            # The default policy chowns every file at each start, so the launcher would rehash the weights.
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        **devices,
        "containers": [{**_server(service, pods), "volumeMounts": mounts}],
        "volumes": [volume for _, volume in volumes],
    }


def _server(service: Service, pods: Pods) -> Object:
    exposure = service.exposure
    optional = {KEY: False, "HF_TOKEN": True} if service.needs_key else {"HF_TOKEN": True}
    health = {"path": "/health", "port": "api", "scheme": "HTTPS" if exposure.tls else "HTTP"}
    return {
        "name": "server",
        "image": container.checked_image(pods.image),
        # This replaces the image's whole ENTRYPOINT. "$" is doubled, since Kubernetes expands $(NAME).
        "command": [container.RUN_SH, *(word.replace("$", "$$") for word in service.options.words)],
        "env": [
            {"name": key, "valueFrom": {"secretKeyRef": {"name": service.name, "key": key, "optional": may}}}
            for key, may in optional.items()
        ],
        "ports": [{"name": "api", "containerPort": exposure.port}],
        "resources": _resources(service, pods),
        # /health would succeed before the model has answered, and before its chips are checked.
        "startupProbe": _probe({"exec": {"command": list(container.IS_READY)}}, START_TIMEOUT),
        "readinessProbe": _probe({"httpGet": health}, 30),
        **_liveness(service, health),
        "lifecycle": {"preStop": {"sleep": {"seconds": _LEAVING_SECONDS}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }


def _liveness(service: Service, health: Object) -> Object:
    """Make the liveness probe, a fallback for when the launcher fails to end a dead or hung engine."""
    options = service.options
    if options.restart_on_failure or not options.hang_seconds():
        return {}
    return {"livenessProbe": _probe({"httpGet": health}, options.hang_seconds() + service.stop_timeout)}


def _probe(action: Object, patience: int) -> Object:
    times = {"periodSeconds": _PERIOD, "timeoutSeconds": _PERIOD, "failureThreshold": patience // _PERIOD}
    return action | times


def _resources(service: Service, pods: Pods) -> Object:
    resources: Object = {"requests": {"memory": _size("--memory", pods.memory)}}
    if needs := service.needs:
        limits: Object = dict(needs.limits)
        if pods.hugepages and needs.hugepages:
            # The DRA driver mounts the huge pages, but without this limit the pod could use none.
            limits["hugepages-1Gi"] = f"{needs.hugepages}Gi"
        if needs.claim:
            resources["claims"] = [{"name": _CLAIM}]
        if limits:
            resources["limits"] = limits
    return resources


def _size(flag: str, text: str) -> str:
    if not re.fullmatch(r"[1-9][0-9]{0,8}(\.[0-9]+)?[MGT]i?", text):
        raise BadUsage(f"{flag} takes a size with its unit, not {text!r}", "For example: 200Gi")
    return text


def _notes(service: Service) -> list[str]:
    notes = container.mount_notes(service)
    if service.needs_key:
        notes.append(f"Create the key: kubectl create secret generic {service.name} --from-file={KEY}=FILE")
    if service.bundle.plan.weights.hub is None:
        notes.append(
            f"Copy all of {service.bundle.root / LOCAL_WEIGHTS}, with its hidden file, "
            f"to a PersistentVolumeClaim named {service.name}-weights."
        )
    return notes


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        """Quote all but plain words. Kubernetes reads more strings as numbers or booleans, such as 1e3."""
        is_plain = re.fullmatch(r"[A-Za-z/][\w./-]+", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
