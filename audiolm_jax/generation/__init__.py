"""Sampling, the cached decoding loop, masked decoding and the cascade of stages."""
