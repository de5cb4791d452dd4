"""shardloader selftest: does this environment deliver batches to a device intact?"""

from __future__ import annotations

import sys
from importlib.metadata import version

import click

from shardloader.cli.console import BAD_DATA, reporting, say


@click.command()
@click.option(
    "--device",
    default="cuda",
    show_default=True,
    help="The device to check, such as cuda, cuda:1, npu, xpu, mps or cpu.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, min_open=True),
    default=2.0,
    show_default=True,
    help="How long each of the three speeds is measured.",
)
def selftest(device: str, seconds: float) -> None:
    """Check that batches reach a device intact, and measure how fast.

    It writes 134 MB of test data to the temporary folder, and removes it again. Exits 1 if the
    device is missing or a check fails. A low speed is reported, but is no failure.
    """
    with reporting():
        from shardloader.bench.selftest import BARE, OURS, Selftest
        from shardloader.loading.device.backend import require_device

        try:
            chosen = require_device(device)
        except ValueError as error:
            say(f"error: {error}", err=True)
            sys.exit(BAD_DATA)
        say(f"device {chosen}, torch {version('torch')}")
        failures, bare = 0, None
        with Selftest(chosen, seconds=seconds) as test:
            for name, fault in test.checks():
                say(f"FAILED  {name}: {fault}" if fault else f"ok      {name}")
                failures += bool(fault)
            say(f"route: {test.route}")
            for name, speed in test.speeds():
                if isinstance(speed, str):
                    say(f"{name:<29}failed: {speed}")
                    failures += name == OURS
                    continue
                bare = speed if name == BARE else bare
                share = f"  {speed / bare:.0%} of the bare copy" if bare and name != BARE else ""
                say(f"{name:<29}{speed:6.2f} GB/s{share}")
        if failures:
            sys.exit(BAD_DATA)
