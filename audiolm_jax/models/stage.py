"""One autoregressive stage: from a batch to a loss."""

import dataclasses
import functools
from typing import Annotated, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int
from pydantic import Field

from audiolm_jax import limits, sharding
from audiolm_jax.layers.dropout import RowKeys, split_keys
from audiolm_jax.layers.linear import Linear, project
from audiolm_jax.layers.stack import Hidden
from audiolm_jax.layers.transformer import Transformer, transformer_flops
from audiolm_jax.models import code_table, losses
from audiolm_jax.models.code_table import CodeTable
from audiolm_jax.models.layout import END, LONGEST_DURATION, LOOK_AHEAD, LOOK_BEHIND, PAD
from audiolm_jax.models.spec import Batch, Spec

_AROUND = LOOK_BEHIND + 1 + LOOK_AHEAD


@dataclasses.dataclass(frozen=True)
class StageSpec(Spec):
    FORMAT: ClassVar[str] = "stage"
    VERSION: ClassVar[int] = 1

    mean_duration: Annotated[float, Field(ge=1, le=limits.POSITIONS)] = 1.0  # frames a unit, in training
    token_dropout: float = 0.0

    def build(self, rngs: nnx.Rngs) -> Stage:
        return Stage(self, rngs)

    @property
    def positions(self) -> int:
        return self.tokens.shapes.get("inputs", (0,))[0] + self.tokens.shapes["targets"][0]

    def training_flops(self) -> int:
        tokens, width, (targets,) = self.tokens, self.network.width, self.tokens.shapes["targets"]
        weights_met = targets * width * tokens.target.size
        if "conditioning" in tokens.shapes:
            weights_met += tokens.frames * _AROUND * tokens.shapes["conditioning"][1] * width**2
        if tokens.has_durations:
            weights_met += targets * width * (2 * width + LONGEST_DURATION)
        return 3 * (transformer_flops(self.network, self.positions) + 2 * weights_met)


class Tables(NamedTuple):
    """Computed once for a whole batch, or for all of decoding."""

    embedding: Float[Array, "vocab width"]
    heads: Float[Array, "levels codes width"]


class Stage(nnx.Module):
    def __init__(self, spec: StageSpec, rngs: nnx.Rngs) -> None:
        tokens, width, dtype = spec.tokens, spec.network.width, spec.dtype
        source, target = tokens.source, tokens.target
        self.spec = spec
        self.transformer = Transformer(spec.network, dtype, rngs)
        self.special_embedding = sharding.parameter(rngs.normal((END + 1, width)), "embed")
        self.target_vectors = nnx.data(code_table.placeholder(target, spec.target_depth))
        self.target_embedding = CodeTable(target, width, spec.target_depth, rngs)
        self.level_embedding = sharding.parameter(rngs.normal((target.levels, width)), "embed")
        self.heads = CodeTable.for_heads(target, width, spec.target_depth, rngs)
        self.head_bias = sharding.parameter(jnp.zeros((target.levels, target.size)), "vocab")
        self.unigram = code_table.uniform(target)
        if source:
            self.source_vectors = nnx.data(code_table.placeholder(source, spec.source_depth))
            self.source_embedding = CodeTable(source, width, spec.source_depth, rngs)
        if "conditioning" in tokens.shapes:
            inputs = _AROUND * tokens.shapes["conditioning"][1] * width
            self.conditioning = Linear.random(rngs, inputs, width, dtype, ("embed", "mlp"))
        if tokens.has_end:
            self.end_head = sharding.parameter(jnp.zeros(width), "embed")
        if tokens.has_durations:
            self.duration_hidden = Linear.random(rngs, 2 * width, width, dtype, ("mlp", "embed"))
            self.duration_head = Linear.random(rngs, width, LONGEST_DURATION, dtype, (None, "mlp"), gain=0.1)

    def tables(self) -> Tables:
        spec = self.spec
        parts = [self.special_embedding[...]]
        if spec.tokens.source:
            parts.append(self.source_embedding(self.source_vectors, spec.dtype))
        parts.append(
            self.target_embedding(self.target_vectors, spec.dtype) + self.level_embedding[...][:, None]
        )
        embedding = jnp.concatenate([part.reshape(-1, spec.network.width) for part in parts])
        # Gathering the table costs less than moving what is looked up in it.
        return Tables(sharding.constrained(embedding), self.heads(self.target_vectors, spec.dtype))

    def prefix_lengths(self, batch: Batch) -> Int[Array, "batch"]:
        return (batch.get("inputs", batch["targets"][:, :0]) != PAD).sum(-1)

    def decoder_inputs(self, batch: Batch) -> Int[Array, "batch time"]:
        """The prefix, the targets and padding, all moved one place right, as t5x's decoder reads them."""
        ids = batch["targets"]
        if "inputs" in batch:
            ids = jnp.concatenate([batch["inputs"], ids], axis=1)
            at, prefix = jnp.arange(ids.shape[1]), self.prefix_lengths(batch)[:, None]
            at = jnp.where(at < prefix, at, at - prefix + batch["inputs"].shape[1])
            ids = jnp.take_along_axis(ids, at, axis=1, mode="fill", fill_value=PAD)
        ids = jnp.pad(ids[:, :-1], ((0, 0), (1, 0)), constant_values=PAD)
        return jnp.where(batch["starts"] == jnp.arange(ids.shape[1]), PAD, ids) if "starts" in batch else ids

    def frame_conditioning(self, tables: Tables, batch: Batch) -> Float[Array, "batch frames width"] | None:
        """The sum of the source's embeddings around each frame, each projected by its place."""
        if "conditioning" not in batch:
            return None
        embedded = sharding.constrained(tables.embedding[batch["conditioning"]], "batch", None, None, None)
        rows, frames = len(embedded), self.spec.tokens.frames
        around = [
            embedded[:, offset : offset + frames].reshape(rows, frames, -1) for offset in range(_AROUND)
        ]
        return sharding.constrained(self.conditioning(jnp.concatenate(around, axis=-1)), "batch", None, None)

    def embed(self, tables: Tables, batch: Batch) -> Hidden:
        x, levels = tables.embedding[self.decoder_inputs(batch)], self.spec.tokens.target.levels
        conditioning = self.frame_conditioning(tables, batch)
        return x if conditioning is None else x + jnp.repeat(conditioning, levels, axis=1)

    def target_states(self, tables: Tables, batch: Batch, dropout_keys: RowKeys | None = None) -> Hidden:
        """The output at each position that predicts a target. A prefix goes no further than this."""
        hidden = self.transformer(self.embed(tables, batch), dropout_keys, batch.get("starts"))
        if not self.spec.tokens.shapes.get("inputs", (0,))[0]:
            return hidden
        cut = functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=batch["targets"].shape[1])
        return jax.vmap(cut)(hidden, self.prefix_lengths(batch))

    def logits(
        self, tables: Tables, hidden: Float[Array, "... rows width"], level: Int[Array, "..."]
    ) -> Float[Array, "... rows classes"]:
        """Each row meets its own level's head alone. The end, if there is one, is the last class."""
        logits = (
            project(hidden, tables.heads[level], self.spec.dtype) + self.head_bias[...][level][..., None, :]
        )
        if not self.spec.tokens.has_end:
            return logits
        end = (hidden * self.end_head[...]).sum(-1, keepdims=True)
        return jnp.concatenate([logits, jnp.where(level[..., None, None] == 0, end, -jnp.inf)], axis=-1)

    def duration_logits(
        self, tables: Tables, hidden: Float[Array, "... width"], unit_ids: Int[Array, "..."]
    ) -> Float[Array, "... durations"]:
        """For 1, 2, ... frames, given the state that predicted a unit and the unit itself."""
        both = jnp.concatenate([hidden, tables.embedding[unit_ids]], axis=-1)
        return self.duration_head(jax.nn.relu(self.duration_hidden(both)))

    def _by_level(self, x: Array) -> Array:
        """[batch, time, ...] as [levels, batch x frames, ...]."""
        levels = self.spec.tokens.target.levels
        x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % levels)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(-1, levels, *x.shape[2:]).swapaxes(0, 1)

    def target_logits(self, batch: Batch) -> Float[Array, "batch time classes"]:
        """The teacher-forced prediction of each target."""
        tables, (rows, time) = self.tables(), batch["targets"].shape
        hidden = self._by_level(self.target_states(tables, batch))
        logits = self.logits(tables, hidden, jnp.arange(len(hidden)))
        return logits.swapaxes(0, 1).reshape(rows, -1, logits.shape[-1])[:, :time]

    def _with_tokens_dropped(self, batch: Batch, keys: RowKeys | None) -> tuple[Batch, RowKeys | None]:
        """Some earlier targets read as the end, so that a small corpus cannot be learnt by heart."""
        if keys is None or not (rate := self.spec.token_dropout):
            return batch, keys
        keys, own = split_keys(keys, 2)
        dropped = jax.vmap(lambda key: jax.random.bernoulli(key, rate, batch["targets"].shape[1:]))(own)
        return {**batch, "targets": jnp.where(dropped, END, batch["targets"])}, keys

    def loss(self, batch: Batch, dropout_keys: RowKeys | None) -> tuple[Array, losses.Metrics]:
        """The objective summed over tokens, and the metrics, whose `loss` counts those tokens."""
        target, tables = self.spec.tokens.target, self.tables()
        hidden = self.target_states(tables, *self._with_tokens_dropped(batch, dropout_keys))
        ids = self._by_level(batch["targets"])
        labels = jnp.where(ids == END, target.size, target.codes(ids))
        logits = self.logits(tables, self._by_level(hidden), jnp.arange(target.levels))
        logits = sharding.constrained(logits, "batch", "vocab")
        nats, log_norm = losses.cross_entropy(logits, labels)
        real = ids != PAD
        metrics = {"loss": losses.total(nats, real)}
        objective = metrics["loss"].sum + self.spec.z_loss * losses.total(jnp.square(log_norm), real).sum
        if target.stream == "acoustic":
            metrics |= losses.by_level(nats, real, target.first_level)
        if self.spec.tokens.has_durations:
            logits = self.duration_logits(tables, hidden, batch["targets"])
            nats, _ = losses.cross_entropy(logits, jnp.maximum(batch["durations"] - 1, 0))
            metrics["duration_loss"] = losses.total(nats, batch["targets"] != PAD)
            objective += metrics["duration_loss"].sum
        return objective, metrics
