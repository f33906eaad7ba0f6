"""cgroup limits, read from a directory tree laid out as the kernel's, and locks where `flock` is unsupported."""

import errno
import math
import os
import re
import sys
import timeit
from pathlib import Path

import psutil
import pytest
import torch
from filelock import SoftFileLease
from support import TINY_OPTIONS

import tinygpt
from tinygpt import TinyGPTError, resources
from tinygpt.options import RunOptions
from tinygpt.storage import locks
from tinygpt.storage.run_directory import RunDirectory
from tinygpt.training.runtime import memory
from tinygpt.training.runtime.hardware import Hardware, set_thread_count

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs cgroups and flock")
CPU = torch.device("cpu")
MEGABYTE = 10**6
# The version, the mount's root, and the directory with the limits. The process is in /job/step.
LAYOUTS = {
    "v1 in a container": (1, "/job/step", "."),
    "v1 with the limits on an ancestor": (1, "/", "job"),
    "v2 in a container": (2, "/job/step", "."),
    "v2 with the limits on an ancestor": (2, "/", "job"),
    "v2 with the limits on the leaf": (2, "/", "job/step"),
}


def write_files(directory, contents):
    directory.mkdir(parents=True, exist_ok=True)
    for name, value in contents.items():
        (directory / name).write_text(f"{value}\n")


@pytest.fixture(params=LAYOUTS)
def set_limits(request, tmp_path, monkeypatch):
    """Return a function that limits the process to 100 MB (30 MB in use), no swap and `cpu_quota` CPUs."""
    version, mount_root, limited_path = LAYOUTS[request.param]
    mount = tmp_path / "cgroup"
    monkeypatch.setattr(resources, "PROCESS_DIRECTORY", tmp_path / "proc")

    def write_limits(cpu_quota=1.5):
        quota = round(cpu_quota * 100_000)
        leaf_path = Path("/job/step").relative_to(mount_root)
        mounts = ["20 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw"]
        if version == 2:
            cgroups = "0::/job/step"
            mounts.append(f"30 20 0:26 {mount_root} {mount} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate")
            write_files(mount / leaf_path, {"memory.max": "max", "cpu.max": "max 100000"})
            limits = {"memory.max": 100 * MEGABYTE, "memory.swap.max": 0, "cpu.max": f"{quota} 100000"}
            write_files(mount / limited_path, limits | {"memory.stat": f"anon {30 * MEGABYTE}\nfile {60 * MEGABYTE}"})
        else:
            cgroups = "4:memory:/job/step\n2:cpu,cpuacct:/job/step\n0::/"
            mounts.append(f"31 20 0:27 {mount_root} {mount}/memory rw - cgroup cgroup rw,memory")
            mounts.append(f"32 20 0:28 {mount_root} {mount}/cpu rw - cgroup cgroup rw,cpu,cpuacct")
            write_files(mount / "memory" / leaf_path, {"memory.limit_in_bytes": 2**63 - 4096})
            write_files(mount / "cpu" / leaf_path, {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100_000})
            limits = dict.fromkeys(("memory.limit_in_bytes", "memory.memsw.limit_in_bytes"), 100 * MEGABYTE)
            write_files(mount / "memory" / limited_path, limits | {"memory.stat": f"total_rss {30 * MEGABYTE}"})
            write_files(mount / "cpu" / limited_path, {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100_000})
        write_files(tmp_path / "proc", {"cgroup": cgroups, "mountinfo": "\n".join(mounts)})

    return write_limits


@pytest.fixture
def host_with_48_cores(monkeypatch):
    thread_counts = [48]
    monkeypatch.setattr(os, "process_cpu_count", lambda: 48)
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def test_the_memory_limit_replaces_the_host_memory(set_limits):
    memory.check_model_fits(10**7, CPU)
    set_limits()
    assert memory.get_device_memory(CPU) == 100 * MEGABYTE
    assert resources.get_available_memory() == 70 * MEGABYTE
    with pytest.raises(TinyGPTError, match="may use 100"):
        memory.check_model_fits(10**7, CPU)


def test_the_cpu_quota_limits_the_default_thread_count(set_limits, host_with_48_cores):
    set_limits()
    assert resources.get_cpu_count() == 2
    set_thread_count(RunOptions())
    assert torch.get_num_threads() == 2
    set_thread_count(RunOptions(threads=6))
    assert torch.get_num_threads() == 6


@pytest.mark.parametrize(("cpu_quota", "expected_speed"), [(0.5, 0.5), (2, 2**0.9)])
def test_the_cpu_quota_limits_the_planned_speed(set_limits, host_with_48_cores, monkeypatch, cpu_quota, expected_speed):
    monkeypatch.setattr(timeit, "repeat", lambda *_, **__: [0.001])
    hardware = Hardware(CPU, "fp16", process_count=1)
    single_core_flops = hardware.measure_flops() / 48**0.9
    set_limits(cpu_quota)
    assert hardware.measure_flops() == pytest.approx(expected_speed * single_core_flops)


def test_without_cgroups_the_host_values_apply(monkeypatch, tmp_path):
    monkeypatch.setattr(resources, "PROCESS_DIRECTORY", tmp_path / "missing")
    assert resources.get_total_memory() == psutil.virtual_memory().total
    assert resources.get_cpu_quota() == math.inf
    assert resources.get_cpu_count() == os.process_cpu_count()


def test_the_real_cgroup_files_are_parsed():
    assert 0 < resources.get_available_memory() <= resources.get_total_memory() <= psutil.virtual_memory().total
    assert 1 <= resources.get_cpu_count() <= os.process_cpu_count()


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK], ids=errno.errorcode.get)
def without_flock(request, monkeypatch):
    def raise_unsupported(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr("fcntl.flock", raise_unsupported)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)


def write_stale_lease(path):
    """Leave the file of a holder that was killed on another host."""
    with SoftFileLease(path, lease_duration=locks.LEASE_SECONDS):
        marker = path.read_text()
    path.write_text(re.sub(r"(?m)^host=.*", "host=another-node", marker))


def test_without_flock_a_stale_lock_from_another_host_expires(without_flock, text_file, capsys):
    write_files(Path("run/checkpoints"), {"tinygpt.lock": "4242\nanother-node"})  # as 0.3.0 left it
    write_stale_lease(Path("run/checkpoints/tinygpt.lease"))
    assert tinygpt.train(text_file, out="run", **TINY_OPTIONS | {"steps": 1}).steps == 1
    assert "Waiting for run/checkpoints/tinygpt.lease" in capsys.readouterr().err


def test_without_flock_a_live_holder_keeps_the_lock(without_flock):
    with RunDirectory(Path("run")).hold_lock(), pytest.raises(TinyGPTError, match=r"Another process.*tinygpt\.lease"):
        RunDirectory(Path("run")).hold_lock().__enter__()


def test_without_flock_a_process_that_lost_the_lock_does_not_save(without_flock):
    run_directory = RunDirectory(Path("run"))
    with run_directory.hold_lock():
        Path("run/checkpoints/tinygpt.lease").unlink()
        with RunDirectory(Path("run")).hold_lock(), pytest.raises(TinyGPTError, match="taken over"):
            run_directory.save_files(lambda directory: (directory / "config.json").touch())
    assert not Path("run/config.json").exists()


def test_a_lock_conflict_names_the_lock_file():
    with RunDirectory(Path("run")).hold_lock(), pytest.raises(TinyGPTError, match=r"checkpoints/tinygpt\.lock"):
        RunDirectory(Path("run")).hold_lock().__enter__()
