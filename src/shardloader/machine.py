"""What this process may really use, inside a container or a cluster job too."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from shardloader.sizes import format_size

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MIB = 1 << 20


def usable_cores(sharers: int = 1) -> int:
    """The cores for this process, if `sharers` like it divide the job's part of this machine."""
    affinity = getattr(os, "sched_getaffinity", None)
    allowed = len(affinity(0)) if affinity else os.cpu_count() or 1
    shares = [quota // sharers for quota in _cpu_quotas()]
    granted, tasks = _cores_granted_by_slurm(), slurm_tasks_on_node()
    if granted:
        shares.append(granted // max(sharers, tasks))
    bound_by_srun = granted and allowed < granted and tasks >= sharers  # Each to its own cores.
    shares.append(allowed if bound_by_srun else allowed // sharers)
    return max(min(shares), 1)


def _cores_granted_by_slurm() -> int:
    """For the whole job on this node, or 0. A site need not confine the job to them."""
    per_task = _slurm_number("SLURM_CPUS_PER_TASK") or 0
    return _slurm_number("SLURM_CPUS_ON_NODE") or per_task * slurm_tasks_on_node()


def _cpu_quotas() -> Iterator[int]:
    for group in _cgroups("cpu"):
        quota = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0].isdigit():
            yield math.ceil(int(quota[0]) / int(quota[1]))


def slurm_tasks_on_node() -> int:
    """How many tasks srun started on this node. 1 if it did not start this process."""
    node = _slurm_number("SLURM_NODEID") or 0
    # "4(x2),3" means four tasks on each of two nodes, and three on a third.
    for part in os.environ.get("SLURM_STEP_TASKS_PER_NODE", "").split(","):
        tasks, _, repeats = part.rstrip(")").partition("(x")
        if not (tasks.isdigit() and (repeats or "1").isdigit()):
            break
        node -= int(repeats or "1")
        if node < 0:
            return int(tasks)
    return 1


def available_memory() -> int:
    """Bytes that can be had without swapping, throttling or a kill. Caches count as free."""
    rooms = [psutil.virtual_memory().available, *_room_in_cgroups()]
    if granted := _memory_granted_by_slurm():
        # Other processes of the job are not counted: nothing says which they are.
        mine = psutil.Process().memory_info()
        rooms.append(granted - mine.rss + getattr(mine, "shared", 0))
    return int(max(min(rooms), 0))


def _room_in_cgroups() -> Iterator[int]:
    for group in _cgroups("memory"):
        # Above memory.high nothing is killed, but the job crawls.
        files = ("memory.max", "memory.high", "memory.limit_in_bytes")
        limits = [int(word) for name in files for word in _words(group / name) if word.isdigit()]
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if not (limits and used):
            continue
        stat = _counters(group / "memory.stat")
        # In version 1, this is all that a container sees of the groups above it.
        limit = min(*limits, stat.get("hierarchical_memory_limit", limits[0]))
        caches = ("active_file", "inactive_file", "slab_reclaimable")
        reclaimable = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in caches)
        yield limit - int(used[0]) + reclaimable


def _memory_granted_by_slurm() -> int:
    """Or 0. A site need not set a cgroup limit, and may still end a job that exceeds this."""
    if per_node := _slurm_number("SLURM_MEM_PER_NODE"):
        return per_node * _MIB
    return (_slurm_number("SLURM_MEM_PER_CPU") or 0) * _cores_granted_by_slurm() * _MIB


def _slurm_number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdigit() else None


def oom_kills() -> int | None:
    """How many processes the kernel has killed for memory in this cgroup, if it tells."""
    for group in _cgroups("memory"):
        counters = _counters(group / "memory.events") or _counters(group / "memory.oom_control")
        if "oom_kill" in counters:
            return counters["oom_kill"]
    return None


def spare_descriptors() -> int | None:
    """How many more files this process may open. None if there is no limit."""
    limit = _ulimit("RLIMIT_NOFILE")
    if sys.platform == "win32" or limit is None:
        return None
    try:
        return max(limit - psutil.Process().num_fds(), 0)
    except OSError:  # Counting them takes one.
        return 0


def spare_address_space() -> int | None:
    """How many more bytes this process may map under `ulimit -v`. None if there is no limit."""
    limit = _ulimit("RLIMIT_AS")
    return None if limit is None else max(limit - int(psutil.Process().memory_info().vms), 0)


def describe_limits() -> str:
    """A sentence for errors: the limits that a new thread, process or mapping can run into."""
    limits = []
    if (nbytes := _ulimit("RLIMIT_AS")) is not None:
        limits.append(f"{format_size(nbytes)} of address space (ulimit -v)")
    if (count := _ulimit("RLIMIT_NPROC")) is not None:
        limits.append(f"{count} processes and threads (ulimit -u)")
    words = [word for group in _cgroups("pids") for word in _words(group / "pids.max")]
    if counts := [int(word) for word in words if word.isdigit()]:
        limits.append(f"{min(counts)} processes and threads (the cgroup's pids.max)")
    if (count := _ulimit("RLIMIT_NOFILE")) is not None:
        limits.append(f"{count} open files (ulimit -n)")
    return f"This process is limited to {', '.join(limits)}." if limits else ""


if sys.platform == "win32":

    def _ulimit(name: str) -> int | None:
        return None

else:
    import resource

    def _ulimit(name: str) -> int | None:
        limit, _ = resource.getrlimit(getattr(resource, name))
        return None if limit == resource.RLIM_INFINITY else limit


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
