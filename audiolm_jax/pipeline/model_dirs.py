"""The config that a model directory keeps as the record of its run."""

from audiolm_jax import atomic
from audiolm_jax.errors import UserError
from audiolm_jax.paths import Location
from audiolm_jax.training import logs

CONFIG = "config.gin"
_HEADING = "# Written by audiolm train.\n"


def require_own(model_dir: Location) -> None:
    """A run writes its config before all else."""
    there = [
        model_dir / name for name in (CONFIG, logs.METRICS, logs.MODEL_INFO) if (model_dir / name).exists()
    ]
    if there and _HEADING.strip().encode() not in there[0].read_bytes():
        raise UserError(f"Training would overwrite {there[0]}. Choose another MODEL_DIR.")


def keep_config(model_dir: Location, text: str) -> None:
    atomic.write_text(model_dir / CONFIG, _HEADING + text)
