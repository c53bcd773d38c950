"""Settings of the allocator and the garbage collector. They affect the whole process, so are the command's."""

import atexit
import ctypes
import gc
import platform
import sys
from importlib import import_module
from types import ModuleType

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it hands each back, and every CPU step faults the pages in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def import_quickly(name: str) -> ModuleType:
    """Import a module without the collector going through torch's objects again and again."""
    if name in sys.modules:
        return sys.modules[name]
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or extensions report what is frozen as leaked
        gc.enable()
