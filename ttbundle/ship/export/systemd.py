"""A systemd unit that serves a bundle from its current folder."""

import os
import pwd
import re
from collections.abc import Sequence
from pathlib import Path

from ttbundle.runtime.base.errors import BadUsage
from ttbundle.runtime.bundle import Bundle
from ttbundle.runtime.engine.exposure import KEY
from ttbundle.ship.export.service import START_TIMEOUT, Export, Service, service_of

_OWN_USER = "ttbundle"
_STARTS = 5
_PAUSE = 30
_SANDBOX = """\
ProtectSystem=strict
ProtectHome=read-only
CapabilityBoundingSet=
ProtectClock=yes
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes"""
"""These settings work only in a system unit, not under `systemctl --user`."""
_FILTERS = """\
NoNewPrivileges=yes
LockPersonality=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM"""


def unit(bundle: Bundle, args: Sequence[str], user: str | None = None, state: Path | None = None) -> Export:
    """Return a unit for the host's systemd, which serves the bundle read-only as `user`."""
    service, user, state = (
        service_of(bundle, args),
        user or _default_user(bundle.root),
        state and state.resolve(),
    )
    if not re.fullmatch(r"\w[\w.@-]*", user, re.ASCII):
        raise BadUsage(f"{user!r} is not a user's name", "Give --user a name or a number.")
    ordering = ["Wants=network-online.target", "After=network-online.target remote-fs.target"]
    # PrivateTmp would hide any of these paths that is under /tmp or /var/tmp.
    paths = filter(None, [bundle.root, state, *service.paths])
    needs_tmp = any(path.is_relative_to(top) for path in paths for top in ("/tmp", "/var/tmp"))
    settings = [
        "# Not a DynamicUser: that implies RemoveIPC, and /dev/shm has locks that all servers use.",
        f"User={user}",
        *_state(state),
        _SANDBOX,
        "ReadWritePaths=/tmp" if needs_tmp else "PrivateTmp=yes",
    ]
    if needs := service.needs:
        # DeviceAllow can resolve a device class only if its driver is loaded before the unit starts.
        modules = [f"modprobe@{module}.service" for module in needs.modules]
        ordering += [f"Wants={' '.join(modules)}", f"After={' '.join([*modules, *needs.after])}"]
        settings += [
            "# /sys, /proc and /dev/shm stay the host's: there its servers see who holds which chip.",
            "DevicePolicy=closed",
            *(f"DeviceAllow=char-{name} rw" for name in needs.device_classes),
        ]
    else:
        settings += ["PrivateDevices=yes", "ProtectProc=invisible"]
    notes = []
    try:
        pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
    except (KeyError, OverflowError):
        notes.append(f"Create the user: useradd --system --no-create-home {user}")
    if state and not state.is_dir():
        notes.append(f"Create {state}, and give it to {user}.")
    return _export(service, settings, notes, ordering)


def user_unit(bundle: Bundle, args: Sequence[str], state: Path | None = None) -> Export:
    """Return a unit for `systemctl --user`. Its state is the bundle, as for a server started by hand."""
    settings = [_state_variable(state.resolve())] if state else []
    notes = ["`loginctl enable-linger` keeps it running while you are logged out."]
    return _export(service_of(bundle, args), settings, notes, rootless=True)


def _export(
    service: Service,
    settings: list[str],
    notes: list[str],
    ordering: Sequence[str] = (),
    rootless: bool = False,
) -> Export:
    config, wanted_by = ("~/.config", "default.target") if rootless else ("/etc", "multi-user.target")
    folder = f"{config}/systemd/{'user' if rootless else 'system'}"
    if service.needs_key:
        notes = [*notes, f"Put {KEY}=... into {config}/ttbundle/{service.name}.env, with mode 600."]
    # Run through bash, as systemd refuses many characters in a program's path. ":" turns off $ expansion.
    command = " ".join(map(_word, [str(service.bundle.root / "run.sh"), *service.options.words]))
    lines = [
        f"# Made by `ttbundle export systemd`. Save it as {folder}/{service.name}.service.",
        "[Unit]",
        f"Description={service.name}, served by vLLM",
        *ordering,
        "# After the target that wants it, so that the host's boot does not wait for the model's.",
        f"After={wanted_by}",
        "# It gives up after so many starts, however slowly each fails, until `systemctl reset-failed`.",
        f"StartLimitBurst={_STARTS}",
        f"StartLimitIntervalSec={(_STARTS + 1) * (START_TIMEOUT + service.stop_timeout + _PAUSE)}",
        "",
        "[Service]",
        "# It counts as started once the model has answered a request.",
        "Type=notify",
        "NotifyAccess=all",
        f"ExecStart=:/bin/bash {command}",
        f"SyslogIdentifier={service.name}",
        f"# For {KEY} and HF_TOKEN.",
        f"EnvironmentFile=-{'%E' if rootless else config}/ttbundle/%N.env",
        f"TimeoutStartSec={START_TIMEOUT}",
        "# Only the launcher gets SIGTERM. It ends the rest in order, so that the engine closes its chips.",
        "KillMode=mixed",
        f"TimeoutStopSec={service.stop_timeout}",
        "SuccessExitStatus=143",
        "Restart=on-failure",
        f"RestartSec={_PAUSE}",
        f"RestartPreventExitStatus={BadUsage.exit_code}",
        "LimitNOFILE=65536",
        *(["LimitMEMLOCK=infinity"] if service.needs else []),
        "",
        *settings,
        _FILTERS,
        "",
        "[Install]",
        f"WantedBy={wanted_by}",
    ]
    return Export("\n".join(lines) + "\n", [*service.not_installed, *notes])


def _word(text: str) -> str:
    """Quote one argument of a unit's command line."""
    if re.fullmatch(r"[\w./:=,@+-]+", text, re.ASCII):
        return text
    escaped = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\x%02x" % found[0][0], os.fsencode(text))
    return '"' + escaped.decode().replace("%", "%%") + '"'


def _state(folder: Path | None) -> list[str]:
    if folder is None:
        return [
            "StateDirectory=ttbundle/%N",
            "StateDirectoryMode=0750",
            "Environment=TTBUNDLE_STATE_DIR=%S/ttbundle/%N",
        ]
    if not str(folder).isprintable():
        raise BadUsage(f"systemd cannot name the folder {str(folder)!r}", "Give --state a plainer path.")
    # ReadWritePaths understands quotes and backslashes, but not the \x escapes that `_word` writes.
    path = re.sub(r'["\\]', r"\\\g<0>", str(folder)).replace("%", "%%")
    return [f'ReadWritePaths="{path}"', _state_variable(folder)]


def _state_variable(folder: Path) -> str:
    return f"Environment={_word(f'TTBUNDLE_STATE_DIR={folder}')}"


def _default_user(root: Path) -> str:
    """Choose the unit's user: the folder's owner, who can read it, or _OWN_USER if root owns it."""
    if uid := root.stat().st_uid:
        return next((each.pw_name for each in pwd.getpwall() if each.pw_uid == uid), str(uid))
    for folder in (root, *root.parents):
        if not folder.stat().st_mode & 0o001:
            raise BadUsage(
                f"the service would run as the user {_OWN_USER}, who may not enter {folder}",
                "Move the bundle to a place such as /opt, or name a user who can read it with --user.",
            )
    return _OWN_USER
