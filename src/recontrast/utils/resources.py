"""The CPUs and memory that this process may use, given its affinity mask, its cgroup and its SLURM allocation."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
# The limit's file, the usage's file and the key of reclaimable page cache in memory.stat, for cgroup v2 and v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def get_cpu_count() -> int:
    """Return the minimum of the affinity mask's size, the cgroup's CPU quota and the SLURM allocation; at least 1."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for directory in _list_cgroup_directories("cpu"):
        match _read_integers(directory / "cpu.max", directory / "cpu.cfs_quota_us", directory / "cpu.cfs_period_us"):
            case [quota, period]:  # an unlimited quota is "max" or -1, which leaves only the period
                limits.append(math.ceil(quota / period))
    if slurm_count := _get_slurm_cpu_count():
        limits.append(slurm_count)
    return max(1, min(limits))


def get_available_memory() -> int:
    """Return the bytes that can still be allocated: the minimum over the host, the cgroup and the SLURM allocation."""
    limits = [psutil.virtual_memory().available]
    for directory in _list_cgroup_directories("memory"):
        for limit_name, usage_name, cache_key in _MEMORY_FILES:
            match _read_integers(directory / limit_name, directory / usage_name):
                case [limit, usage]:
                    statistics = dict(line.split() for line in _read_text(directory / "memory.stat").splitlines())
                    limits.append(limit - usage + int(statistics.get(cache_key, 0)))
    megabytes = _get_integer_variable("SLURM_MEM_PER_NODE")
    megabytes = megabytes or _get_integer_variable("SLURM_MEM_PER_CPU") * (_get_slurm_cpu_count() or 1)
    if megabytes:
        limits.append(megabytes * 2**20 - psutil.Process().memory_info().rss)
    return max(0, int(min(limits)))


def _list_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directory of this process's cgroup for `controller`, and its ancestors, whose limits also apply."""
    for line in _read_text(_CGROUP_MEMBERSHIP).splitlines():
        _, controllers, cgroup = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # cgroup v2 lists no controllers
            relative_path = PurePosixPath(cgroup.lstrip("/"))
            for path in (relative_path, *relative_path.parents):
                yield _CGROUP_ROOT / controllers / path


def _get_slurm_cpu_count() -> int:
    """Return the CPUs that SLURM allocated to this task or else to this node's job step; 0 outside SLURM."""
    return _get_integer_variable("SLURM_CPUS_PER_TASK") or _get_integer_variable("SLURM_CPUS_ON_NODE")


def _get_integer_variable(name: str) -> int:
    """Return the environment variable `name` as an integer, or 0 if it is unset or not a non-negative integer."""
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def _read_integers(*paths: Path) -> list[int]:
    """Return the non-negative integers in those of `paths` that are readable."""
    return [int(word) for path in paths for word in _read_text(path).split() if word.isdecimal()]


def _read_text(path: Path) -> str:
    """Return the content of `path`, or an empty string if it is unreadable, as it is outside Linux."""
    try:
        return path.read_text()
    except OSError:
        return ""
