"""Runs a program on a terminal of its own."""

import contextlib
import fcntl
import os
import pty
import subprocess
import termios
import tty


def start(command, **options):
    """Gives the process, and the other side of its terminal, which passes bytes unchanged."""
    screen, terminal = pty.openpty()
    tty.setraw(terminal)
    process = subprocess.Popen(
        command,
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        **options,
    )
    os.close(terminal)
    return process, os.fdopen(screen, "rb", buffering=0)


def run(command, **options):
    """Gives the exit status, and all the bytes that reached the terminal."""
    process, screen = start(command, **options)
    shown = b""
    with process, screen, contextlib.suppress(OSError):  # which is how a terminal's output ends
        while piece := screen.read(4096):
            shown += piece
    return process.returncode, shown
