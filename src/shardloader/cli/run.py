"""shardloader run: start a command whose DataLoaders all deliver through the ring."""

from __future__ import annotations

import ctypes
import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import click

from shardloader import __version__, dataloader, processes

_STARTUP = str(Path(dataloader.__file__).absolute().with_name("startup"))
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126  # As a shell has them.


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...]) -> None:
    """Run COMMAND, such as `python train.py`, with its DataLoaders cured of shared-memory errors.

    Every DataLoader with workers, in every Python process under COMMAND, then delivers through
    the ring. It gives the same batches as before. Signals and the exit code are COMMAND's own.
    """
    program = shutil.which(command[0])
    is_script = command[0].endswith(".py")
    if program is None or (is_script and sys.platform == "win32"):  # Windows ignores #! lines.
        advice = f" Use: shardloader run python {command[0]}" if is_script else ""
        click.echo(f"error: {command[0]} is not a program that can be run.{advice}", err=True)
        sys.exit(_NOT_EXECUTABLE if os.path.exists(command[0]) else _NOT_FOUND)
    search_path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": search_path, "SHARDLOADER_RUN": _STARTUP}
    click.echo(f"shardloader {__version__} is on: DataLoaders deliver through its ring.", err=True)
    try:
        _become(program, command, environment)
    except OSError as error:
        click.echo(f"error: {command[0]} could not be started: {error.strerror}.", err=True)
        sys.exit(_NOT_EXECUTABLE)


def _become(program: str, command: tuple[str, ...], environment: dict[str, str]) -> None:
    if sys.platform == "win32":  # Its exec starts another process, and returns to the shell.
        for number in (signal.SIGINT, signal.SIGBREAK):  # The console sends the command its own.
            signal.signal(number, lambda *_: None)
        child = subprocess.Popen([program, *command[1:]], env=environment)
        processes.end_with_this_process(child.pid)
        sys.exit(ctypes.c_int32(child.wait()).value)  # Unsigned, a crash's status would be lost.
    # Python ignores these, and exec would keep that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(program, command, environment)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        os.execve("/bin/sh", ["sh", program, *command[1:]], environment)  # It has no #! line.
