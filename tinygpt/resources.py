"""The memory and CPU time that this process may use. psutil and torch report the host's, and ignore cgroup limits."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
lazy import torch

PROCESS_DIRECTORY = Path("/proc/self")


def _read_fields(path: Path) -> list[list[str]]:
    """Return the whitespace-separated fields of each line, or no lines if the file cannot be read."""
    try:
        return [line.split() for line in path.read_text(errors="surrogateescape").splitlines()]
    except OSError:
        return []


def _read_limit(path: Path) -> float:
    """Return the file's first value. A missing file, "max" (cgroup v2) and -1 (v1) mean no limit."""
    match _read_fields(path):
        case [[value, *_]] if value.isdecimal():
            return int(value)
    return math.inf


def _find_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and of its ancestors, whose limits all apply."""
    cgroup_paths: dict[str, Path] = {}  # by controller; the key of the cgroup v2 hierarchy is ""
    for fields in _read_fields(PROCESS_DIRECTORY / "cgroup"):
        _, controllers, path = " ".join(fields).split(":", 2)
        cgroup_paths |= dict.fromkeys(controllers.split(","), Path(path))
    for _, _, _, mount_root, mount_point, *fields in _read_fields(PROCESS_DIRECTORY / "mountinfo"):
        file_system = fields[fields.index("-") + 1]
        if file_system == "cgroup2":
            cgroup_path = cgroup_paths.get("")
        elif file_system == "cgroup" and controller in fields[-1].split(","):
            cgroup_path = cgroup_paths.get(controller)
        else:
            continue
        if cgroup_path and cgroup_path.is_relative_to(mount_root):  # a container mounts only its own subtree
            relative_path = cgroup_path.relative_to(mount_root)
            yield from (mount_point / path for path in (relative_path, *relative_path.parents))


def _get_memory_limit(*file_names: str) -> float:
    directories = _find_cgroup_directories("memory")
    return min((_read_limit(directory / name) for directory in directories for name in file_names), default=math.inf)


def get_total_memory() -> int:
    return int(min(psutil.virtual_memory().total, _get_memory_limit("memory.max", "memory.limit_in_bytes")))


def get_total_memory_with_swap() -> int:
    swap_bytes = 0.0
    with suppress(OSError, RuntimeError):  # on Windows it needs performance counters, which may be disabled
        swap_bytes = min(psutil.swap_memory().total, _get_memory_limit("memory.swap.max"))
    return int(min(get_total_memory() + swap_bytes, _get_memory_limit("memory.memsw.limit_in_bytes")))


def get_available_memory() -> int:
    """Return the bytes that can still be allocated. The page cache counts as available, since it can be evicted."""
    available_bytes = psutil.virtual_memory().available
    for directory in _find_cgroup_directories("memory"):
        statistics = {name: int(value) for name, value in _read_fields(directory / "memory.stat")}
        for limit_name, usage_name in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            unused_bytes = _read_limit(directory / limit_name) - statistics.get(usage_name, 0)
            available_bytes = min(available_bytes, unused_bytes)
    return int(max(available_bytes, 0))


def get_cpu_quota() -> float:
    """Return the CPU seconds per second that the cgroup allows: 1.5 under `docker --cpus 1.5`, or infinity."""
    quotas = [math.inf]
    for directory in _find_cgroup_directories("cpu"):
        match _read_fields(directory / "cpu.max"):
            case [[quota, period]] if quota.isdecimal():
                quotas.append(int(quota) / int(period))
        if math.isfinite(quota_microseconds := _read_limit(directory / "cpu.cfs_quota_us")):
            quotas.append(quota_microseconds / _read_limit(directory / "cpu.cfs_period_us"))
    return min(quotas)


def get_cpu_count() -> int:
    """Return the number of logical CPUs that the affinity mask and the quota allow."""
    return math.ceil(min(os.process_cpu_count() or 1, get_cpu_quota()))


def get_cpu_quota_per_process() -> float:
    """Return the CPU quota divided among the processes that a launcher started on this machine."""
    return get_cpu_quota() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def limit_threads_to_cpu_quota() -> None:
    """Lower torch's default thread count to the quota. More threads would be throttled while others wait for them."""
    quota = get_cpu_quota_per_process()
    if "OMP_NUM_THREADS" not in os.environ and quota < torch.get_num_threads():
        torch.set_num_threads(math.ceil(quota))
