"""How a running server passes from one version of its bundle to another, seen from the incoming version.

The outer launcher keeps the code that it started with, so what it and an inner one tell each other is a
format: a Handover, and the signals in watchdog.py.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from ttbundle.runtime.base.errors import Failure

FORMAT = 1


class Handover(NamedTuple):
    """What the outer launcher gives an inner one that is to take over. The key stays in the environment."""

    root: str
    words: Sequence[str]
    """The server's own command line."""
    listener: int
    log: int
    """These two are inherited descriptors."""
    generation: int = 0
    """How many inner launchers came before this one."""
    earlier: Sequence[str] = ()
    """The snapshot, venv and `rolled_back_from` of a version to go back to, in place of the bundle's."""
    standby: bool = False
    """Whether to import vLLM, and then wait for a restart."""

    def to_word(self) -> str:
        """Write it as one argument."""
        return json.dumps({"format": FORMAT, **self._asdict()})

    @classmethod
    def from_word(cls, word: str) -> Handover:
        """Read what `to_word` wrote."""
        fields = json.loads(word)
        if fields.pop("format") != FORMAT:
            raise Failure("another version of ttbundle started this server", "Stop it, and start it again.")
        return cls(**fields)
