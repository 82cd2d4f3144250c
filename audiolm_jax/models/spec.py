"""What the descriptions of all models have in common."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from flax import nnx

from audiolm_jax.layers.stack import TransformerConfig
from audiolm_jax.layers.weights import template_of, with_weights
from audiolm_jax.models.layout import TokenLayout
from audiolm_jax.runtime import ComputeType

Batch = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Spec(abc.ABC):
    """All that it takes to build a model again.

    The model has `spec`, `loss` for the trainer, and `target_logits(batch)` for comparing copies of it.
    """

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int]

    tokens: TokenLayout
    network: TransformerConfig
    dtype: ComputeType
    z_loss: float = 0.0
    source_depth: int | None = None  # of the tokenizers' vectors, where the tables are functions of them
    target_depth: int | None = None

    @abc.abstractmethod
    def build(self, rngs: nnx.Rngs) -> Any:
        """With random weights."""

    @property
    @abc.abstractmethod
    def positions(self) -> int:
        """Of the network's sequence, in one padded example."""

    @abc.abstractmethod
    def training_flops(self) -> int:
        """For one padded example, as MFU counts them: the products, three times over, and none recomputed."""

    def shapes_only(self) -> Any:
        return template_of(self.build)

    def with_weights(self, weights: Mapping[str, Any]) -> Any:
        return with_weights(self.shapes_only(), weights)
