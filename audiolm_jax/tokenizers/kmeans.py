"""k-means over standardised features."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from audiolm_jax.errors import UserError
from audiolm_jax.layers.linear import product
from audiolm_jax.layers.quantizers import nearest

_SEEDING_FRAMES = 16  # a cluster: k-means++ reads its frames once for every cluster
_ITERATIONS = 50
_CHUNK = 256  # frames assigned at once, so that one shape serves every length

_nearest = jax.jit(nearest)


@dataclasses.dataclass(frozen=True)
class KMeans:
    mean: Float[np.ndarray, "width"]
    deviation: Float[np.ndarray, "width"]
    centroids: Float[np.ndarray, "clusters width"]

    def assign(self, features: Float[np.ndarray, "frames width"]) -> Int[np.ndarray, "frames"]:
        standard = np.pad((features - self.mean) / self.deviation, ((0, -len(features) % _CHUNK), (0, 0)))
        centroids = jnp.asarray(self.centroids)
        chunks = standard.reshape(-1, _CHUNK, len(self.mean))
        return np.concatenate([_nearest(chunk, centroids) for chunk in chunks])[: len(features)]


def _seed_centroids(x: Array, clusters: int, key: Array) -> Array:
    """Greedy k-means++: of a few frames drawn by their squared distance, the one that helps most."""
    norms = jnp.square(x).sum(-1)

    def pick(distances: Array, key: Array) -> tuple[Array, Array]:
        drawn = jax.random.categorical(key, jnp.log(distances + 1e-30), shape=(8,))
        to_drawn = jnp.maximum(0, norms[:, None] + norms[drawn] - 2 * product("fw,cw->fc", x, x[drawn]))
        options = jnp.minimum(distances[:, None], to_drawn)
        best = options.sum(0).argmin()
        return options[:, best], x[drawn[best]]

    return lax.scan(pick, jnp.full(len(x), 1e20), jax.random.split(key, clusters))[1]


@functools.partial(jax.jit, static_argnames="clusters")
def _centroids(x: Array, clusters: int, key: Array) -> Array:
    def improve(_: Array, centroids: Array) -> Array:
        owner = nearest(x, centroids)
        counts = jnp.bincount(owner, length=clusters)[:, None]
        return jnp.where(
            counts > 0, jax.ops.segment_sum(x, owner, clusters) / jnp.maximum(counts, 1), centroids
        )

    sample_key, seed_key = jax.random.split(key)
    sample = jax.random.permutation(sample_key, len(x))[: _SEEDING_FRAMES * clusters]
    return lax.fori_loop(0, _ITERATIONS, improve, _seed_centroids(x[sample], clusters, seed_key))


def fit(features: Float[np.ndarray, "frames width"], clusters: int, seed: int) -> KMeans:
    if len(features) < clusters:
        raise UserError(
            f"{clusters} clusters need at least as many frames, and the audio gave {len(features)}. "
            "Use more audio or fewer clusters."
        )
    mean = features.mean(0, dtype=np.float64).astype(np.float32)
    centred = features - mean
    deviation = np.sqrt(np.square(centred).mean(0, dtype=np.float64)).clip(min=1e-6).astype(np.float32)
    return KMeans(
        mean, deviation, np.asarray(_centroids(centred / deviation, clusters, jax.random.key(seed)))
    )
