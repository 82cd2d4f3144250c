"""Which tokens SoundStorm hides: at random in training, and by a schedule in decoding.

Levels come in *groups*, which are generated one after another. In the paper's model each level is a group
of its own. In the flat variant they all make one.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int, PRNGKeyArray


def training_mask(
    key: PRNGKeyArray, length: Int[Array, ""], shape: tuple[int, ...]
) -> tuple[Int[Array, ""], Bool[Array, "groups levels frames"]]:
    """For one example of `length` frames: the group in hand, and what is hidden.

    After a prompt of random length, that is each token of the group with probability cos(u), for u uniform
    up to a right angle, and every token of the later groups.
    """
    groups, _, frames = shape
    prompt_key, group_key, share_key, token_key = jax.random.split(key, 4)
    prompt = jax.random.randint(prompt_key, (), 0, length)
    group = jax.random.randint(group_key, (), 0, groups)
    share = jnp.cos(jax.random.uniform(share_key, maxval=jnp.pi / 2))
    later = jnp.arange(groups)[:, None, None] - group
    hidden = (later > 0) | ((later == 0) & jax.random.bernoulli(token_key, share, shape[1:]))
    return group, hidden & (jnp.arange(frames) >= prompt) & (jnp.arange(frames) < length)


def left_hidden(count: Int[Array, "..."], done: Int[Array, ""], passes: Int[Array, ""]) -> Int[Array, "..."]:
    """Of a group's `count` tokens, once `done` of its passes are done."""
    share = jnp.cos(jnp.pi / 2 * done / passes) * (1 + 1e-6)  # in float32, cos(pi / 3) is just under a half
    return jnp.where(done < passes, jnp.minimum(count * share, count - 1), 0).astype(int).clip(min=0)
