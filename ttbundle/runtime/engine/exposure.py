"""Where the server listens, and who may call it."""

import errno
import json
import socket
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ttbundle.runtime.base.errors import BadUsage, Failure
from ttbundle.runtime.engine.arguments import convert, last_value, within

KEY = "VLLM_API_KEY"
DEFAULT_PORT = 8000
_BACKLOG = 65535
"""As many waiting connections as the kernel allows. Python's SOMAXCONN may be as low as 128."""
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Exposure(NamedTuple):
    """A server's address, and its rules for who may call."""

    host: str
    port: int
    key: str
    origins: Sequence[str] = ()
    """The web pages that may call."""
    tls: bool = False

    @property
    def local_address(self) -> str:
        """Where a client on this host finds the server."""
        return _WILDCARDS.get(self.host, self.host)

    @property
    def url(self) -> str:
        """The server's URL for a client on this host."""
        host = f"[{self.local_address}]" if ":" in self.host else self.local_address
        return f"{'https' if self.tls else 'http'}://{host}:{self.port}"


def port_in(args: Sequence[str]) -> int | None:
    """Return the port that vLLM's arguments name, if any."""
    text = last_value(args, "--port")
    return None if text is None else int(convert("--port", text, within(0, 65535), "a number up to 65535"))


def key_in(environ: Mapping[str, str], name: str = KEY) -> str:
    """Return the API key in the variable `name`, or "" if there is none."""
    # A key read from a file or a Secret often ends in a newline, which no client could send.
    key = environ.get(name, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise BadUsage(f"{name} has characters that cannot be sent in a header", "Use printable ASCII.")
    return key


def is_loopback(host: str) -> bool:
    """Return whether only this host can reach the address."""
    return host.startswith("127.") or host == "::1"


def with_key(exposure: Exposure, environ: Mapping[str, str], *, no_auth: bool) -> Exposure:
    """Add the caller's API key. Refuse to listen beyond loopback without one, unless `no_auth` is set."""
    key = key_in(environ)
    if key and no_auth:
        raise BadUsage(f"--no-auth was given, but {KEY} is set", "Drop one of them.")
    if not (key or no_auth or is_loopback(exposure.host)):
        raise BadUsage(
            f"listening on {exposure.host} would let anyone on the network use this server",
            f"Set {KEY} in the environment, or give --no-auth if that is what you want.",
        )
    return exposure._replace(key=key)


def host_address(flag: str, text: str | None) -> str:
    """Read the value of an option that says where to listen. The default is the loopback."""
    return "127.0.0.1" if text in (None, "localhost") else convert(flag, text or "", address, "an IP address")


def exposure_in(args: Sequence[str]) -> Exposure:
    """Read where vLLM's arguments have the server listen. The result has no key yet."""
    origins = last_value(args, "--allowed-origins") or "[]"
    port = port_in(args)
    return Exposure(
        host=host_address("--host", last_value(args, "--host")),
        port=DEFAULT_PORT if port is None else port,
        key="",
        origins=convert(
            "--allowed-origins", origins, _origins, """a list such as '["http://localhost:3000"]'"""
        ),
        tls=bool(last_value(args, "--ssl-certfile")),
    )


def address(text: str) -> str:
    """Return an IP address in its usual spelling, or raise ValueError."""
    family = socket.AF_INET6 if ":" in text else socket.AF_INET
    try:
        return socket.inet_ntop(family, socket.inet_pton(family, text.strip("[]")))
    except OSError:
        raise ValueError(text) from None


def _origins(text: str) -> list[str]:
    origins = json.loads(text)
    if not isinstance(origins, list) or not all(isinstance(origin, str) for origin in origins):
        raise ValueError(text)
    return [origin.rstrip("/").lower() for origin in origins]


def claim_port(host: str, port: int, prefix: str = "--") -> socket.socket:
    """Return a listening socket. It listens at once, as binding alone would let a second server bind too.

    `prefix` is for error messages, which name the options as `{prefix}host` and `{prefix}port`.
    """
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        listener.listen(_BACKLOG)
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise port_taken(port, prefix) from None
        raise Failure(
            f"cannot listen on {host}, port {port}: {error.strerror}",
            f"Choose another {prefix}host or {prefix}port.",
        ) from None
    return listener


def port_taken(port: int, prefix: str = "--") -> Failure:
    """Return the failure for a port that another program has. `prefix` is as for `claim_port`."""
    ours = " ./run.sh --status shows this folder's servers." if prefix == "--" else ""
    return Failure(f"port {port} is in use", f"Choose another with {prefix}port.{ours}")
