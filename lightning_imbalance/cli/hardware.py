"""What the machine can do, and how much of its memory a run takes."""

import contextlib
import ctypes
import platform
import re
from pathlib import Path
from typing import Any

import torch


def has_native_bfloat16(accelerator: Any = "auto") -> bool:
    """Tell whether bfloat16 will be faster than float32 on the device that the Trainer will choose."""
    if accelerator != "cpu" and torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    on_cpu = accelerator == "cpu" or (accelerator == "auto" and not torch.backends.mps.is_available())
    return on_cpu and torch.cpu._is_avx512_bf16_supported()


def reset_peak_memory() -> None:
    """Start measuring afresh, so that one run's peak is not the next one's."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # see proc_pid_clear_refs(5)


def peak_megabytes() -> int | None:
    """Give the GPU's peak if one is in use, or on Linux the process's."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() // 2**20
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s+(\d+) kB", status.read_text()) if status.exists() else None
    return None if peak is None else int(peak[1]) // 1024
