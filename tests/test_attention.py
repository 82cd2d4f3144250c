import jax
import jax.numpy as jnp
import numpy as np
import pytest
from formulas import causal_formula, relative_error, with_gradients

from audiolm_jax.layers import attention
from audiolm_jax.layers.linear import project


def test_the_buckets_are_those_of_t5():
    import torch
    from transformers.models.t5.modeling_t5 import T5Attention

    expected = T5Attention._relative_position_bucket(-torch.arange(400), bidirectional=False).numpy()
    np.testing.assert_array_equal(attention.bucket_of(np.arange(400)), expected)


@pytest.mark.parametrize(
    ("time", "dtype", "tolerance"),
    [(1, "float32", 1e-5), (128, "float32", 1e-5), (389, "float32", 1e-5), (129, "bfloat16", 2e-2)],
)
def test_banded_equals_dense_with_gradients(time, dtype, tolerance):
    rng = np.random.default_rng(time)
    query, key, value, cotangent = rng.normal(0, 1.1, (4, 2, 3, time, 7)).astype(np.float32)
    inputs = query, key, value, rng.normal(size=(3, 32)).astype(np.float32)

    def banded(query, key, value, table):
        return attention.banded_attention(query, key, value, attention.band(table), None, dtype)

    pairs = zip(
        with_gradients(banded, inputs, cotangent),
        with_gradients(causal_formula, inputs, cotangent),
        strict=True,
    )
    assert max(relative_error(*pair) for pair in pairs) < tolerance


def test_no_array_spans_time_by_time():
    time = 640
    x, table = jnp.zeros((1, 1, time, 4)), jnp.zeros((1, 32))

    def loss(x, table):
        return attention.banded_attention(x, x, x, attention.band(table), None, "float32").sum()

    program = jax.jit(jax.grad(loss, (0, 1))).lower(x, table).as_text()
    assert f"128x{time}x" in program
    assert f"{time}x{time}x" not in program


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("dtype", "bound"), [("bfloat16", 2e-2), ("float32", 1e-5)])
def test_products_of_any_shape_match_numpy_s(seed, dtype, bound):
    rng = np.random.default_rng(seed)
    rows, inputs, outputs = (int(rng.choice([1, 2, 3, 17, 64, 129])) for _ in range(3))
    x, weight, cotangent = (
        rng.normal(size=shape).astype(np.float32)
        for shape in ((rows, inputs), (outputs, inputs), (rows, outputs))
    )
    actual = with_gradients(lambda x, weight: project(x, weight, dtype), (x, weight), cotangent)
    expected = x @ weight.T, cotangent @ weight, cotangent.T @ x
    assert max(map(relative_error, actual, expected, strict=True)) < bound
