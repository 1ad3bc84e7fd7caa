"""A Containerfile that copies an installed bundle, so the image contains exactly what served on the host."""

import json
import re
from collections.abc import Sequence
from shlex import quote

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.base.secrets import SECRET_FILE_NAME
from ttbundle.runtime.bundle import ADAPTERS, LOCAL_LORA, LOCAL_WEIGHTS, LOCK, PROGRAMS, SPEC, Bundle
from ttbundle.runtime.engine.exposure import KEY, is_loopback
from ttbundle.runtime.packages.additions import SIGNS, additions_in
from ttbundle.runtime.packages.contents import CONTENTS
from ttbundle.runtime.targets import target_for
from ttbundle.ship.export.service import START_TIMEOUT, Export, Service, require_utf8, service_of

ROOT = "/opt/bundle"
RUN_SH = f"{ROOT}/run.sh"
WEIGHTS = f"{ROOT}/{LOCAL_WEIGHTS}"
STATE = "/state"
UID = 10001
IS_READY = (RUN_SH, "--status")
"""The health check. It succeeds once the model has answered, and until its engine dies."""
_RECIPE = (*PROGRAMS, SPEC, LOCK)
_TAKE_OUT = "No image builds until the spec names it, or `ttbundle verify --repair` takes it out."
# A `find` test for hidden files, secrets and logs. `build` puts none in a recipe, so any was added by hand.
_PRIVATE = rf"\( -name '.*' -o -type f -regextype egrep -iregex '.*/({SECRET_FILE_NAME}|.*\.log)' \)"


def contained_service(bundle: Bundle, args: Sequence[str]) -> Service:
    """Describe the server as a container runs it, on every address."""
    service = service_of(bundle, ["--host", "0.0.0.0", *args])
    if is_loopback(service.exposure.host):
        raise BadUsage(
            f"nothing outside a container can reach its {service.exposure.host}",
            "Leave --host out. To keep it local, publish the port as 127.0.0.1:PORT:PORT.",
        )
    require_utf8(service.options.words)
    return service


def checked_image(name: str) -> str:
    """Return an image's name, or refuse a malformed one."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*([:/@][\w.-]+)*", name, re.ASCII):
        raise BadUsage(f"{name!r} is not an image's name", "Write it as [registry/]name[:tag][@digest].")
    return name


def mount_notes(service: Service) -> list[str]:
    """Tell the user of each file that the arguments name and the image lacks."""
    return [f"{path} is not in the image: mount it at that path." for path in service.paths]


def containerfile(bundle: Bundle, args: Sequence[str], base: str) -> Export:
    """Return the Containerfile for a bundle, on the image `base`."""
    service = contained_service(bundle, args)
    folders = target_for(bundle.plan.kind).installed_folders if service.needs else ()
    installed = ["venv", *(name for name in folders if (bundle.root / name).is_dir())]
    code = [".ttbundle", *(name for name in (ADAPTERS, LOCAL_LORA) if (bundle.root / name).is_dir())]
    lines = [
        "# Made by `ttbundle export container`. Build it with the installed bundle as its context:",
        f"#   docker build -f Containerfile -t {service.name} BUNDLE",
        "# With podman or buildah, add --format docker, or they leave out the health check.",
        f"#   docker run {' '.join(_run_options(service))} {service.name}",
        f"ARG BASE={checked_image(base)}",
        "",
        "# Hidden files, keys and logs that lie beside the adapter go no further than this stage.",
        "FROM ${BASE} AS recipe",
        f"COPY {' '.join(_RECIPE)} /recipe/",
        *(f"COPY {name}/ /recipe/{name}/" for name in code),
        f"RUN find /recipe -mindepth 2 {_PRIVATE} -prune -exec rm -r {{}} + && chmod -R a+rX,go-w /recipe",
        "",
        "# In order of change: the system, the packages, then the launcher and the author's code.",
        "FROM ${BASE}",
        f"RUN install -d -o {UID} -g 0 -m 770 {STATE}",
        *(f"COPY {name}/ {ROOT}/{name}/" for name in installed),
        "# Fails the build if a checkout or a package was installed by hand.",
        f"RUN {_only_locked_packages(bundle)}",
        f"COPY --from=recipe /recipe/ {ROOT}/",
        "# Fails the build unless those packages are the lock's, and vLLM imports on this base.",
        f"RUN bash {ROOT}/install.sh && chmod 755 {ROOT}/*.sh",
        "",
        f"ENV TTBUNDLE_STATE_DIR={STATE} HOME={STATE}",
        f"USER {UID}:{UID}",
        f"VOLUME {STATE}",
        f"EXPOSE {service.exposure.port}",
        f"HEALTHCHECK --timeout=20s --start-period={START_TIMEOUT}s CMD {json.dumps(IS_READY)}",
        f"ENTRYPOINT {json.dumps([RUN_SH, *service.options.words])}",
    ]
    added = [f"{name} was added to venv/ by hand. {_TAKE_OUT}" for name in additions_in(bundle)]
    return Export("\n".join(lines) + "\n", [*service.not_installed, *added, *mount_notes(service)])


def _only_locked_packages(bundle: Bundle) -> str:
    """Return a shell command that fails if packages were added by hand. It runs when the image is built."""
    files = " ".join(f"{bundle.lock.site_packages}/{sign}" for sign in SIGNS)
    listed = f'test ! -e "$file" || grep -qF "\\"$file\\"" {CONTENTS}'
    refuse = f'echo "$file was added by hand." {quote(_TAKE_OUT)} >&2; exit 1'
    return f"cd {ROOT}/venv && for file in {files}; do {listed} || {{ {refuse}; }}; done"


def _run_options(service: Service) -> list[str]:
    port, needs = service.exposure.port, service.needs
    options = [
        f"-p 127.0.0.1:{port}:{port}",
        f"--stop-timeout {service.stop_timeout}",
        f"-v {service.name}:{STATE}",
    ]
    if service.needs_key:
        options.append(f"-e {KEY}")
    if service.bundle.plan.weights.hub is None:
        options.append(f"-v BUNDLE/{LOCAL_WEIGHTS}:{WEIGHTS}:ro")
    if needs:
        options += needs.run_options
    return [*options, "--ipc host" if needs and needs.host_ipc else "--shm-size 1g"]
