"""The device, the precision and the threads that a run uses."""

import ctypes
import os
import platform
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import psutil
import torch
lazy from accelerate import Accelerator, DistributedType

from tinygpt.devices import select_device
from tinygpt.errors import TinyGPTError
from tinygpt.options import RunOptions
from tinygpt.resources import get_cpu_count, get_cpu_quota_per_process, limit_threads_to_cpu_quota
lazy from tinygpt.kernels.training.matmul import has_kernel, multiply_matrices

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPES["int16"] = torch.float32  # only the fused matmul rounds to int16, and only inside itself
MATMUL_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int16": torch.int16}  # of the fused matmul
M_TRIM_THRESHOLD = -1  # from malloc.h
M_MMAP_MAX = -4
PROBE_MATRIX_SIZE = 384
PROBE_REPEAT_COUNT = 24
TORCH_PEAK_FRACTION = 0.35  # of a large matmul's FLOP/s, which a training step on a CPU reaches
FUSED_PEAK_FRACTION = 0.55
THREAD_SCALING_EXPONENT = 0.9  # speed is proportional to thread_count ** THREAD_SCALING_EXPONENT


@dataclass(frozen=True)
class Hardware:
    """What a plan may depend on. Only a plan for --minutes may measure the speed."""

    device: torch.device
    precision: str
    process_count: int
    is_sharded: bool = False  # by FSDP2

    @property
    def worker_count(self) -> int:
        return self.process_count * (torch.get_num_threads() if self.device.type == "cpu" else 1)

    def measure_flops(self) -> float:
        """Estimate the FLOP/s of training on CPUs, over all processes, from the fastest of many single-thread matmuls.

        Even a busy machine leaves one of those undisturbed, so a load at start-up does not shrink the plan.
        """
        thread_count = torch.get_num_threads()
        multiply = self._select_matmul(torch.ones(PROBE_MATRIX_SIZE, PROBE_MATRIX_SIZE, dtype=DTYPES[self.precision]))
        torch.set_num_threads(1)
        try:
            seconds = min(timeit.repeat(lambda: multiply()[0, 0].item(), number=1, repeat=PROBE_REPEAT_COUNT))
        finally:
            torch.set_num_threads(thread_count)
        core_count = min(thread_count, get_cpu_quota_per_process())  # the short probe is not throttled
        speedup = min(core_count**THREAD_SCALING_EXPONENT, core_count)
        peak_fraction = FUSED_PEAK_FRACTION if self._has_fused_matmul() else TORCH_PEAK_FRACTION
        return peak_fraction * 2 * PROBE_MATRIX_SIZE**3 / seconds * speedup * self.process_count

    def _has_fused_matmul(self) -> bool:
        if self.precision not in MATMUL_DTYPES or not find_spec("llvmlite"):
            return False
        return has_kernel(MATMUL_DTYPES[self.precision])

    def _select_matmul(self, matrix: torch.Tensor) -> Callable[[], torch.Tensor]:
        if self._has_fused_matmul():
            fused_matmul = partial(multiply_matrices, matrix, matrix, MATMUL_DTYPES[self.precision])
            with suppress(Exception):  # training will report why the fused kernels cannot run
                fused_matmul()
                return fused_matmul
        return partial(torch.matmul, matrix, matrix)


def choose_precision(device: torch.device) -> str:
    """Return the fastest precision. Without hardware support, bf16 is several times slower than fp32."""
    if device.type == "cuda":
        major_capability = torch.cuda.get_device_capability(device)[0]
        if major_capability >= 8:
            return "bf16"
        return "fp16" if major_capability == 7 else "fp32"  # 7, as in a T4, has tensor cores but no bf16
    level = torch.backends.cpu.get_cpu_capability()  # this obeys ATEN_CPU_CAPABILITY
    if device.type == "cpu" and level == "AVX512" and torch.cpu.get_capabilities().get("avx512_bf16"):
        return "bf16"
    return "int16" if supports_int16(device) else "fp32"


def supports_int16(device: torch.device) -> bool:
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and has_avx2 and find_spec("llvmlite") is not None


def set_up_hardware(
    accelerator: Accelerator | None, precision: str | None, options: RunOptions
) -> tuple[Accelerator | None, Hardware]:
    """Return the Accelerator, if any, and the hardware. A plain run creates none: its state is global."""
    set_thread_count(options)
    device = select_device(options.device)
    if device.type == "cpu":
        disable_malloc_trimming()
    if precision == "int16" and not supports_int16(device):
        raise TinyGPTError(
            f"--precision int16 needs llvmlite and --device cpu on x86 with AVX2, and the device is {device.type}. "
            "Choose another --precision."
        )
    if not (accelerator or "WORLD_SIZE" in os.environ or "ACCELERATE_MIXED_PRECISION" in os.environ):
        return None, Hardware(device, precision or choose_precision(device), process_count=1)

    accelerator = accelerator or Accelerator(cpu=device.type == "cpu")
    distributed_type = accelerator.distributed_type
    is_fsdp1 = distributed_type == DistributedType.FSDP and not accelerator.is_fsdp2
    if is_fsdp1 or distributed_type in (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM, DistributedType.XLA):
        raise TinyGPTError(
            f"This Accelerate config asks for {distributed_type.value}. Use DDP, or FSDP with fsdp_version: 2."
        )
    launch_precision = accelerator.mixed_precision
    if launch_precision not in ("no", *([precision] if precision else DTYPES)):
        conflict = f"--precision {precision} differs" if precision else "TinyGPT trains in bf16, fp16 or fp32"
        raise TinyGPTError(
            f"Accelerate is set to {launch_precision}, but {conflict}. Launch with --mixed_precision no."
        )
    precision = precision or (choose_precision(accelerator.device) if launch_precision == "no" else launch_precision)
    return accelerator, Hardware(accelerator.device, precision, accelerator.num_processes, accelerator.is_fsdp2)


def set_thread_count(options: RunOptions) -> None:
    """`accelerate launch` sets OMP_NUM_THREADS=1 by itself, which would leave cores idle."""
    if options.threads:
        torch.set_num_threads(options.threads)
    elif "ACCELERATE_MIXED_PRECISION" in os.environ and torch.get_num_threads() == 1:
        cpu_count = get_cpu_count()
        cores = min(cpu_count, psutil.cpu_count(logical=False) or cpu_count)
        torch.set_num_threads(max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    else:
        limit_threads_to_cpu_quota()


def disable_malloc_trimming() -> None:
    """glibc returns large blocks to the system, and mapping them again takes up to a third of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(setting, value)


@contextmanager
def use_deterministic_kernels(device: torch.device, is_enabled: bool) -> Iterator[None]:
    """Force deterministic CUDA kernels. CPU kernels already are."""
    if not is_enabled or device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
