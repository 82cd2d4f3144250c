"""What depends on the machine and the installation."""

import ctypes
import platform
import re
from pathlib import Path
from typing import Literal

import jax

ComputeType = Literal["float32", "bfloat16"]

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from glibc's malloc.h


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def fastest_compute_type() -> ComputeType:
    """bfloat16 on accelerators and on CPUs with instructions for it, else float32."""
    cpuinfo = Path("/proc/cpuinfo")
    if not on_cpu() or (cpuinfo.exists() and re.search(r"\b(avx512|amx)_bf16\b", cpuinfo.read_text())):
        return "bfloat16"
    return "float32"


def enable_compilation_cache() -> None:
    """Keeps compiled programs between processes, unless the user has set up JAX's cache already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(Path.home() / ".cache/audiolm_jax/xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def reuse_freed_memory() -> None:
    """Makes glibc keep freed memory for this process. Call it before the first computation.

    XLA's CPU back end allocates its buffers anew on every call. By default glibc maps each large one
    afresh, and the page faults cost about a third of a large matrix product's time.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
            libc.mallopt(option, value)


def shipped(name: Literal["gin", "data"]) -> Path:
    """A folder of shipped files: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "shipped"
    return (installed if installed.is_dir() else package.parent) / name
