"""Commands on a real terminal, 80 columns wide."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios
import time


def on_terminal(*command, until=lambda written: False, **options):
    """Run a command, and return what it has written when it ends, or once `until` is content with that."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    written, deadline = b"", time.monotonic() + 90
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, **options) as process:
        os.close(theirs)
        try:
            while not until(written.decode(errors="replace")):
                assert select.select([ours], [], [], 90)[0] and time.monotonic() < deadline, written
                written += os.read(ours, 4096)
        except OSError:  # This is how a terminal ends.
            pass
        finally:
            process.terminate()
            os.close(ours)
    return written.decode()


def screen(written):
    """The lines that stay to be seen, without their colours."""
    lines = re.sub(r"\x1b\[\d+m", "", written).split("\r\n")
    left = [line.rpartition("\r\x1b[K")[2] for line in lines]
    return left if left[-1] else left[:-1]
