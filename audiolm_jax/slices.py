"""Accelerators as their makers rate them, and slices of them by name."""

import dataclasses
import re

from audiolm_jax.errors import UserError

GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Chip:
    platform: str  # as JAX lowers for it
    kinds: tuple[str, ...]  # as JAX's `device_kind` gives it
    flops: float  # dense bfloat16, a second
    memory: int
    cores: int = 1  # the names of v4 and v5p slices count cores
    runtime: str = ""  # Cloud TPU's image for it


CHIPS = {  # by the names that Cloud TPU takes
    "v4": Chip("tpu", ("TPU v4",), 275e12, 32 * GIB, 2, "tpu-ubuntu2204-base"),
    "v5litepod": Chip("tpu", ("TPU v5 lite", "TPU v5e"), 197e12, 16 * GIB, 1, "v2-alpha-tpuv5-lite"),
    "v5p": Chip("tpu", ("TPU v5", "TPU v5p"), 459e12, 95 * GIB, 2, "v2-alpha-tpuv5"),
    "v6e": Chip("tpu", ("TPU v6 lite", "TPU v6e"), 918e12, 32 * GIB, 1, "v2-alpha-tpuv6e"),
    "h100": Chip("cuda", ("NVIDIA H100 80GB HBM3",), 989e12, 80 * 10**9),
}
MOST_CHIPS = 1024


@dataclasses.dataclass(frozen=True)
class Slice:
    name: str
    chip: Chip
    chips: int  # JAX sees one device in each


def parse(name: str) -> Slice:
    match = re.fullmatch(r"(\w+)-([1-9]\d*)", name.lower().replace("v5e-", "v5litepod-"))
    if not match or match[1] not in CHIPS or int(match[2]) % CHIPS[match[1]].cores:
        raise UserError(f"There is no slice {name}. Name one like v4-32, v5e-16, v5p-32, v6e-16 or h100-8.")
    chip = CHIPS[match[1]]
    if (chips := int(match[2]) // chip.cores) > MOST_CHIPS:
        raise UserError(f"{name} has {chips} chips, and the limit is {MOST_CHIPS}.")
    return Slice(match[0], chip, chips)
