"""The cores and memory this process may really use, inside a container or a cluster job too."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        quota = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def available_memory() -> int:
    """Bytes that can be had without swapping or an OOM kill. Clean page cache counts as free."""
    available: int = psutil.virtual_memory().available
    for group in _cgroups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            stat = _counters(group / "memory.stat")
            lists = ("active_file", "inactive_file")
            cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in lists)
            available = min(available, max(int(limit[0]) - int(used[0]) + cache, 0))
    return available


def oom_kills() -> int | None:
    """How many processes the kernel has killed for memory in this cgroup, if it tells."""
    for group in _cgroups("memory"):
        counters = _counters(group / "memory.events") or _counters(group / "memory.oom_control")
        if "oom_kill" in counters:
            return counters["oom_kill"]
    return None


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup folders (v1 and v2), innermost first. Any of them may hold a limit."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
            own = Path(path.lstrip("/"))
            yield from (root / group for group in (own, *own.parents))


def _counters(path: Path) -> dict[str, int]:
    words = _words(path)
    return dict(zip(words[::2], map(int, words[1::2]), strict=False))


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
