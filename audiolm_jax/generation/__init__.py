"""Sampling, the cached decoding loop and the cascade of stages."""
