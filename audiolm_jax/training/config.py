"""The trainer's settings."""

import dataclasses
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt

from audiolm_jax import limits, sharding
from audiolm_jax.errors import UserError
from audiolm_jax.storage.lease import LONGEST_TERM
from audiolm_jax.training.optimizers import OptimizerConfig


@dataclasses.dataclass(frozen=True)
class TrainerConfig:
    train_steps: PositiveInt  # absolute: a resumed run stops here too
    batch_size: Annotated[PositiveInt, Field(le=limits.EXAMPLES)]  # over all devices
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    random_seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    num_microbatches: PositiveInt | None = None  # None lets a stage take as few as fit in memory
    num_partitions: PositiveInt = 1  # devices that split each layer's heads and units
    fsdp_size: PositiveInt = 1  # replicas that share one copy of the weights and of the optimizer's state
    logical_axis_rules: sharding.Rules = sharding.RULES

    log_period: PositiveInt = 25
    eval_period: PositiveInt = 1000
    eval_examples: PositiveInt = 1024  # at most
    sample_period: PositiveInt | None = 10_000
    profile_steps: tuple[PositiveInt, PositiveInt] | None = None  # the first and the last to trace
    wandb_project: str | None = None

    checkpoint_period: PositiveInt = 1000
    keep_checkpoints: PositiveInt = 3
    keep_period: PositiveInt | None = None  # checkpoints at its multiples stay for good
    max_skipped_steps: PositiveInt = 10  # in a row
    watchdog_seconds: PositiveFloat = 1800
    lease_seconds: Annotated[float, Field(ge=1, le=LONGEST_TERM)] = 30

    def __post_init__(self) -> None:
        sharding.check_rules(self.logical_axis_rules)
        if self.keep_period and self.keep_period % self.checkpoint_period:
            raise UserError(
                f"keep_period, {self.keep_period}, must be a multiple of checkpoint_period, "
                f"{self.checkpoint_period}."
            )
        if self.profile_steps and self.profile_steps[0] > self.profile_steps[1]:
            raise UserError(f"profile_steps must be (first, last), not {self.profile_steps}.")

    @property
    def identity(self) -> dict[str, Any]:
        """What must not change when a run is resumed. The rest may follow the hardware."""
        return {
            "batch_size": self.batch_size,
            "random_seed": self.random_seed,
            "optimizer": vars(self.optimizer),
        }
