"""Real torchrun jobs on gloo, over loopback."""

import ctypes
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.scenarios.running import environment

CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x40000000, 0x8914, 1


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def keep_to_loopback():
    """torchrun's store listens on every interface. Where permitted, leave this thread only one."""
    import fcntl

    if ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0:
        with socket.socket() as handle:
            fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def torchrun(*arguments, **options):
    """Start one launcher for each node, and return the first one's output."""
    with ThreadPoolExecutor(1, initializer=keep_to_loopback) as thread:
        return thread.submit(launch, *arguments, **options).result()


def launch(*arguments, ranks=2, nodes=1, cwd=None, check=True):
    shape = [f"--nnodes={nodes}", f"--nproc-per-node={ranks // nodes}"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launchers = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                "torch.distributed.run",
                *shape,
                *meeting,
                f"--node-rank={node}",
                *map(str, arguments),
            ],
            env=environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"),
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for node in range(nodes)
    ]
    try:
        outputs = [launcher.communicate(timeout=240) for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.terminate()
    for launcher, (_, errors) in zip(launchers, outputs, strict=True):
        assert (launcher.returncode == 0) == check, errors
    return outputs[0][0]
