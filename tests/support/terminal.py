"""Commands on a real terminal, 80 columns wide."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import termios
from contextlib import suppress


def open_terminal():
    """Return the side that a person reads, and the descriptor for a command."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    return os.fdopen(ours, "rb", buffering=0), theirs


def on_terminal(*command, **options):
    """Run a command, and return all that it wrote."""
    terminal, theirs = open_terminal()
    written = b""
    with terminal, subprocess.Popen(command, stdout=theirs, stderr=theirs, **options):
        os.close(theirs)
        with suppress(OSError):  # This is how a terminal ends.
            while data := terminal.read(4096):
                written += data
    return written.decode()


def screen(written):
    """The lines that stay to be seen, without their colours."""
    lines = re.sub(r"\x1b\[\d+m", "", written).split("\r\n")
    left = [line.rpartition("\r\x1b[K")[2] for line in lines]
    return left if left[-1] else left[:-1]
