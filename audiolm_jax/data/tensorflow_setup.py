"""TensorFlow, for reading data alone."""

import contextlib

import tensorflow as tf


def keep_off_accelerators() -> None:
    """It would take the memory that JAX needs. A user's module that has run TensorFlow already has chosen."""
    with contextlib.suppress(RuntimeError):
        for kind in ("GPU", "TPU"):
            tf.config.set_visible_devices([], kind)
