"""Tests for CPU and memory limits, on a simulated host with 64 CPUs and 500 GiB."""

import os
from types import SimpleNamespace

import psutil
import pytest

from recontrast.utils import resources

GIB = 2**30


@pytest.fixture(autouse=True)
def simulate_host(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GIB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda process: SimpleNamespace(rss=GIB))
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP", tmp_path / "membership")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, (64, 500)),
        ({"membership": "0::/", "cpu.max": "max 100000", "memory.max": "max", "memory.current": 5}, (64, 500)),
        (
            {
                "membership": "0::/job/step",
                "job/step/cpu.max": "max 100000",
                "job/cpu.max": "150000 100000",
                "job/memory.max": 8 * GIB,
                "job/memory.current": 5 * GIB,
                "job/memory.stat": f"anon 1\ninactive_file {3 * GIB}",
            },
            (2, 6),
        ),
        (
            {
                "membership": "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1",
                "cpu,cpuacct/cpu.cfs_quota_us": 400000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 4 * GIB,
                "memory/memory.usage_in_bytes": GIB,
            },
            (4, 3),
        ),
    ],
    ids=["none", "unlimited", "v2_ancestor", "v1_container"],
)
def test_limits_follow_cgroup(tmp_path, files, expected):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert (resources.get_cpu_count(), resources.get_available_memory() / GIB) == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"CPUS_PER_TASK": 4, "CPUS_ON_NODE": 8, "MEM_PER_CPU": 2048}, (4, 7)),
        ({"CPUS_ON_NODE": 8, "MEM_PER_NODE": 16384}, (8, 15)),
        ({"CPUS_PER_TASK": "", "MEM_PER_NODE": 0}, (64, 500)),
    ],
)
def test_limits_follow_slurm(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert (resources.get_cpu_count(), resources.get_available_memory() / GIB) == expected
