"""What depends on the machine."""

import re
from pathlib import Path
from typing import Literal

import jax

ComputeType = Literal["float32", "bfloat16"]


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
