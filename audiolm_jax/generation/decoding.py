"""Decodes one window of a stage: a prefill, then one compiled loop over a fixed, donated cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from audiolm_jax import runtime
from audiolm_jax.generation import sampling
from audiolm_jax.generation.replicas import Replicas
from audiolm_jax.generation.windows import Decoded, Window
from audiolm_jax.layers.cache import Cache
from audiolm_jax.layers.linear import jit_for_decoding, round_weights
from audiolm_jax.layers.transformer import CachedTransformer
from audiolm_jax.models.layout import END, PAD
from audiolm_jax.models.spec import Batch
from audiolm_jax.models.stage import Stage, Tables

_CPU_ROWS, _ACCELERATOR_ROWS = 16, 64  # at most, in one batch


class _Rows(NamedTuple):
    frames: Int[Array, "batch"]
    earliest_end: Int[Array, "batch"]
    key_data: Int[Array, "batch 2"]


class _Start(NamedTuple):
    known: Int[Array, "batch"]  # targets
    position: Int[Array, "batch"]
    conditioning: Float[Array, "batch frames width"] | None


class _State(NamedTuple):
    step: Int[Array, ""]
    caches: list[Cache]
    last: Int[Array, "batch"]  # ids
    elapsed: Float[Array, "batch"]  # frames
    active: Bool[Array, "batch"]
    outputs: tuple[Array, Array, Array]  # ids, durations and log-probabilities, each [batch, time]


class _Network(nnx.Module):
    """A stage laid out for decoding."""

    def __init__(self, stage: Stage) -> None:
        embedding, heads = stage.tables()
        self.tables = nnx.data(Tables(embedding, heads.astype(stage.spec.dtype)))
        self.transformer = CachedTransformer(stage.transformer)
        self.stage = nnx.clone(stage)
        del self.stage.transformer
        self.vectors = nnx.data(sampling.vectors_to_pull(stage))
        round_weights(self)

    def _durations(self, hidden: Array, ids: Array, keys: PRNGKeyArray, settings: sampling.Settings) -> Array:
        spec = self.stage.spec
        if not spec.tokens.has_durations:
            return jnp.full(len(ids), spec.mean_duration)
        # Any temperature below 1 would favour the commonest duration, the shortest, and so rush the speech.
        unbiased = sampling.Settings(jnp.where(settings.temperature > 0, 1.0, 0.0), 0, 1.0)
        return 1.0 + sampling.sample(self.stage.duration_logits(self.tables, hidden, ids), keys, unbiased)

    def _allowed(self, logits: Array, state: _State, rows: _Rows) -> Array:
        tokens, classes = self.stage.spec.tokens, jnp.arange(logits.shape[-1])
        if tokens.stage == "semantic":  # a unit never follows itself
            return jnp.where(classes == state.last[:, None] - tokens.target.first_id, -jnp.inf, logits)
        too_early = (state.elapsed < rows.earliest_end)[:, None]
        return jnp.where((classes == tokens.target.size) & too_early, -jnp.inf, logits)

    def prefill(self, batch: Batch, rows: _Rows) -> tuple[_Start, _State]:
        stage, zeros = self.stage, jnp.zeros(batch["targets"].shape)
        known = (batch["targets"] != PAD).sum(-1)
        position = stage.prefix_lengths(batch) + known
        return _Start(known, position, stage.frame_conditioning(self.tables, batch)), _State(
            step=jnp.array(0),
            caches=self.transformer.prefill(stage.embed(self.tables, batch), position),
            last=stage.decoder_inputs(batch)[jnp.arange(len(known)), position],
            elapsed=zeros[:, 0],
            active=rows.frames > 0,
            outputs=(zeros.astype(int), zeros, zeros),
        )

    def loop(self, start: _Start, first: _State, rows: _Rows, settings: sampling.Settings) -> _State:
        stage, tables, target = self.stage, self.tables, self.stage.spec.tokens.target
        known, position, conditioning = start
        every, keys = jnp.arange(len(known)), jax.random.wrap_key_data(rows.key_data)

        def advance(state: _State) -> _State:
            step, level = state.step, state.step % target.levels  # all rows begin a frame together
            x = tables.embedding[state.last]
            if conditioning is not None:
                x += conditioning[every, (known + step) // target.levels]
            hidden, caches = self.transformer.step(x, state.caches, position + step)
            logits = stage.logits(tables, hidden, level)
            code_keys, duration_keys = jax.vmap(lambda key: jax.random.split(jax.random.fold_in(key, step)))(
                keys
            ).T
            code = sampling.sample(self._allowed(logits, state, rows), code_keys, settings)
            if self.vectors is not None:
                code = sampling.pulled(code, logits, self.vectors[level], settings)
            ids = jnp.where(code == target.size, END, target.first_id + level * target.size + code)
            durations = self._durations(hidden, ids, duration_keys, settings)
            kept = state.active & (ids != END)
            new = (jnp.where(kept, ids, PAD), durations, jax.nn.log_softmax(logits)[every, code])
            outputs = jax.tree.map(lambda old, column: old.at[:, step].set(column), state.outputs, new)
            elapsed = state.elapsed + jnp.where(level == target.levels - 1, durations, 0)
            return _State(step + 1, caches, ids, elapsed, kept & (elapsed < rows.frames), outputs)

        return lax.while_loop(lambda state: state.active.any(), advance, first)


_prepare, _prefill = jax.jit(_Network), jax.jit(_Network.prefill)


def compiled_loop() -> Any:
    return jit_for_decoding(_Network.loop, donate="first")


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def prefilled(
    network: _Network, windows: Sequence[Window], key_data: np.ndarray
) -> tuple[_Start, _State, _Rows]:
    """What the loop starts from, padded to a power of two of rows."""
    size = _power_of_two(len(windows))
    limits = np.zeros((2, size), np.int32)
    for row, window in enumerate(windows):
        limits[:, row] = window.frames, window.frames if window.earliest_end is None else window.earliest_end
    rows = _Rows._make([*limits, np.pad(key_data, ((0, size - len(windows)), (0, 0)))])
    batch = network.stage.spec.tokens.batch([window.known for window in windows], size)
    start, state = _prefill(network, batch, rows)
    return start, state, rows


class Decoder:
    """Compiles once for each power of two that a batch is padded to, whatever the windows hold."""

    def __init__(self, stage: Stage) -> None:
        self.tokens = stage.spec.tokens
        self.replicas = Replicas(_prepare(stage))

    def __call__(
        self, windows: Sequence[Window], key_data: Int[np.ndarray, "windows 2"], settings: sampling.Settings
    ) -> list[Decoded]:
        share = _power_of_two(-(-len(windows) // self.replicas.count))
        most = min(share, _CPU_ROWS if runtime.on_cpu() else _ACCELERATOR_ROWS)
        parts = [slice(start, start + most) for start in range(0, len(windows), most)]
        batches = self.replicas.map(
            lambda net, at: self._batch(net, windows[at], key_data[at], settings), parts
        )
        return [row for batch in batches for row in batch]

    def _batch(
        self, network: _Network, windows: Sequence[Window], key_data: np.ndarray, settings: sampling.Settings
    ) -> list[Decoded]:
        last = compiled_loop()(network, *prefilled(network, windows, key_data), settings)
        outputs, target = jax.device_get(last.outputs), self.tokens.target
        decoded = []
        for row in range(len(windows)):
            ids, durations, log_probs = (
                x[row, outputs[0][row] != PAD].reshape(-1, target.levels) for x in outputs
            )
            decoded.append(Decoded(target.codes(ids), durations[:, 0], log_probs))
        return decoded
