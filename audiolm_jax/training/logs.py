"""What a run writes for people: metrics.jsonl, TensorBoard's events and model-info.txt."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import tensorboardX
from flax import nnx

from audiolm_jax import atomic
from audiolm_jax.models.losses import Metrics

METRICS, MODEL_INFO = "metrics.jsonl", "model-info.txt"


def means(steps: Iterable[Metrics]) -> dict[str, float]:
    """Each metric over all that it counted, in several steps."""
    sums = jax.tree.map(lambda *values: math.fsum(values), *jax.device_get(list(steps)))
    return {name: total.sum / total.weight for name, total in sums.items() if total.weight}


def read_metrics(model_dir: Path) -> list[dict[str, float]]:
    path = model_dir / METRICS
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]  # a kill can cut the last one short


class MetricsLog:
    """Goes on from `step`. What a killed run logged past it is dropped, since those steps run again."""

    def __init__(self, model_dir: Path, step: int) -> None:
        kept = [row for row in read_metrics(model_dir) if row["step"] <= step]
        atomic.write_text(model_dir / METRICS, "".join(json.dumps(row) + "\n" for row in kept))
        self._file = (model_dir / METRICS).open("a", buffering=1)
        self._board = tensorboardX.SummaryWriter(str(model_dir), purge_step=step + 1)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self._file.write(json.dumps({"step": step, **values}) + "\n")
        for name, value in values.items():
            self._board.add_scalar(name if "/" in name else f"train/{name}", value, step)

    def close(self) -> None:
        self._file.close()
        self._board.close()


def parameter_count(variables: Mapping[str, nnx.Variable[Any]]) -> int:
    return sum(
        math.prod(variable.shape) for variable in variables.values() if isinstance(variable, nnx.Param)
    )


def write_model_info(
    model_dir: Path, variables: Mapping[str, nnx.Variable[Any]], shapes: Mapping[str, Any]
) -> None:
    rows = [
        f"{name:45} {'trained' if isinstance(variables[name], nnx.Param) else 'fixed':8} "
        f"{math.prod(x.shape):>12,}  {list(x.shape)!s:22} {x.sharding.spec}\n"
        for name, x in shapes.items()
    ]
    total = f"Total number of parameters: {parameter_count(variables)}\n"
    atomic.write_text(model_dir / MODEL_INFO, "".join(rows) + total)
