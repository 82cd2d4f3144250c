"""The `tokenize` command, and the codec through the Python API."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import audiolm_jax
from audiolm_jax.cli.main import execute
from audiolm_jax.layers.conformer import conformer_flops
from audiolm_jax.layers.stack import TransformerConfig
from audiolm_jax.storage import records
from audiolm_jax.tokenizers.kmeans import KMeans
from audiolm_jax.tokenizers.semantic import SemanticTokenizer
from benchmarks import inputs, works
from benchmarks.turns import Ready, Setting


def _mimi_flops(seconds: float) -> float:
    """Of the convolutions and the Transformer in either direction, which mirror each other."""
    rate, width, products = inputs.CODEC_RATE, 64, 0
    for stride in (4, 5, 6, 8):
        products += rate * (2 + 4) * width**2  # a residual unit, and then twice the width at a lower rate
        rate, width = rate // stride, 2 * width
    products += rate * (3 * width * 512 + 8 * (12 * 512**2 + 2 * 250 * 512))
    return 2 * products * seconds


def tokenize(setting: Setting) -> Ready:
    """From the files to records, with the loading of both models."""
    folder, dtype = Path(setting.inputs), setting.dtype
    corpus, semantic = inputs.corpus(folder, setting.size), Path(tempfile.mkdtemp(dir=folder))
    encoder = audiolm_jax.load_encoder(folder / inputs.ENCODER, works.ENCODER_LAYER, dtype)
    kmeans = KMeans(
        np.zeros(encoder.width, np.float32), np.ones(encoder.width, np.float32), inputs.centroids()
    )
    SemanticTokenizer(encoder, works.ENCODER_LAYER, 2, dtype, kmeans).save(semantic)  # type: ignore[arg-type]
    flags = [f"--audio={corpus}", f"--semantic={semantic}", f"--codec={folder / inputs.CODEC}"]

    def run() -> dict[str, int]:
        with tempfile.TemporaryDirectory(dir=folder) as out:
            execute(["tokenize", *flags, "--least-fidelity=0", f"--out={out}"])
            frames = sum(int(records.Records(Path(out)).lengths(split).sum()) for split in records.SPLITS)
        return {"codes": frames * works.LEVELS, "semantic tokens": 2 * frames}

    network, lengths = TransformerConfig(works.ENCODER_LAYER, 1024, 16, 4096), inputs.lengths(setting.size)
    flops = {dtype: float(sum(conformer_flops(network, round(50 * x)) for x in lengths))}
    return Ready(run, flops | {"float32": flops.get("float32", 0) + _mimi_flops(sum(lengths))})


def _codec(setting: Setting) -> Any:
    return audiolm_jax.load_codec(Path(setting.inputs) / inputs.CODEC)


def codec_encode(setting: Setting) -> Ready:
    codec, wave = _codec(setting), inputs.wave(setting.size, inputs.CODEC_RATE)
    return Ready(
        lambda: {"codes": codec.encode(wave, works.LEVELS).size}, {"float32": _mimi_flops(setting.size)}
    )


def codec_decode(setting: Setting) -> Ready:
    codec, codes = _codec(setting), inputs.codes(setting.size)
    return Ready(lambda: {"samples": len(codec.decode(codes))}, {"float32": _mimi_flops(setting.size)})


WORKS = {each.__name__: each for each in (tokenize, codec_encode, codec_decode)}
