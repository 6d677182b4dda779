"""Starts ranks of the program on this machine, with Open MPI."""

import json
import os
import subprocess

# Shared memory only, as root or not, and on fewer cores than ranks. octet sleeps while it waits.
MPIRUN = [
    *("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
    *("--mca", "pml", "ob1", "--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"),
    *("--mca", "mpi_yield_when_idle", "0"),
]


def command(octet, *groups):
    """Each group is a number of ranks and their arguments."""
    words = []
    for count, *arguments in groups:
        words += [":", "-n", str(count), *octet.command(*arguments)]
    return MPIRUN + words[1:]


def run(octet, *groups, status=0, env=None):
    done = subprocess.run(
        command(octet, *groups),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=900,
        env=os.environ | (env or {}),
    )
    assert done.returncode == status, done.stderr
    assert "no longer those of rank 0" not in done.stderr
    return done


def train(octet, count, *arguments, **options):
    """What --json prints, with the messages under "log". One rank runs without a launcher."""
    arguments = ("train", *arguments, "--json")
    done = octet.run(*arguments) if count == 1 else run(octet, (count, *arguments), **options)
    return json.loads(done.stdout) | {"log": done.stderr}


def complaint(octet, *groups, status=2, **options):
    """The one message of a job that fails."""
    done = run(octet, *groups, status=status, **options)
    (message,) = [line for line in done.stderr.splitlines() if line.startswith("octet: ")]
    return message
