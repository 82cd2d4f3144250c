"""What depends on the machine."""

import functools
import re
import timeit
import warnings
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp

from audiolm_jax import paths, slices

ComputeType = Literal["float32", "bfloat16"]


def platform() -> str:
    """As JAX lowers for it: cpu, tpu, cuda or rocm."""
    return jax.export.default_export_platform()


def on_cpu() -> bool:
    return platform() == "cpu"


def fastest_compute_type() -> ComputeType:
    """bfloat16 on accelerators and on CPUs with instructions for it, else float32."""
    cpuinfo = Path("/proc/cpuinfo")
    if not on_cpu() or (cpuinfo.exists() and re.search(r"\b(avx512|amx)_bf16\b", cpuinfo.read_text())):
        return "bfloat16"
    return "float32"


@functools.cache
def peak_flops() -> float:
    """Of one device: as its maker rates it if that is known, or else as one matrix product measures it."""
    for chip in slices.CHIPS.values():
        if jax.local_devices()[0].device_kind in chip.kinds:
            return chip.flops
    size = 1024 if on_cpu() else 8192
    x = jnp.ones((size, size), fastest_compute_type())
    product = jax.jit(lambda x: jnp.einsum("ri,oi->ro", x, x, preferred_element_type=jnp.float32))
    return 2 * size**3 / min(timeit.repeat(lambda: product(x).block_until_ready(), number=1, repeat=8))


def enable_compilation_cache() -> None:
    """Keeps compiled programs between processes, unless the user has set up JAX's cache already."""
    # A kill or a full disk can cut an entry short. That program is then compiled, and nothing else follows.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache entry")
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(paths.cache_folder("xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
