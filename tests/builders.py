"""Small things for tests to work on: audio, random tokenizers, stages and commands."""

import json
import os
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

from audiolm_jax.audio import write_audio
from audiolm_jax.data.tasks import TaskConfig
from audiolm_jax.layers.stack import TransformerConfig
from audiolm_jax.layers.weights import weights_of, with_weights
from audiolm_jax.models.layout import AUTOREGRESSIVE
from audiolm_jax.models.soundstorm import SoundStormSpec
from audiolm_jax.models.stage import StageSpec
from audiolm_jax.storage import bundles, checkpoints, documents
from audiolm_jax.storage.records import Stream
from audiolm_jax.tokenizers.registry import load_codec
from audiolm_jax.tokenizers.semantic import load_semantic

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests/stored"
VARIANTS = [(stage, layout) for stage in AUTOREGRESSIVE for layout in ("paper", "aligned")]

SMALLEST = [
    "--gin.TransformerConfig.layers=2",
    "--gin.TransformerConfig.width=32",
    "--gin.TransformerConfig.heads=2",
    "--gin.TransformerConfig.mlp_width=64",
    "--gin.StageConfig.dtype=float32",
    "--gin.BATCH_SIZE=4",
]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def melody(seconds, rate, seed=0):
    """A tone whose pitch and loudness jump every 0.1 s, over faint noise."""
    rng, samples = np.random.default_rng(seed), round(seconds * rate)
    pitch, gain = (
        rng.uniform(*span, samples * 10 // rate + 1).repeat(rate // 10) for span in ((100, 3000), (0.05, 0.6))
    )
    wave = (gain * np.sin(2 * np.pi * pitch.cumsum() / rate))[:samples]
    return (wave + rng.normal(0, 0.01, samples)).astype(np.float32)


def write_corpus(folder, seconds):
    for index, length in enumerate(seconds):
        write_audio(folder / f"clip{index}.wav", melody(length, 16000, seed=index), 16000)
    return folder


def _save_randomised(model, folder, seed):
    """transformers starts many weights at zero or one, where a mistake in a port would not show."""
    import torch

    torch.manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if name.endswith("cluster_usage"):
            tensor.uniform_(0.5, 2)
        elif name.endswith("embed_sum"):
            tensor.normal_(0, 0.3)
        elif tensor.ndim > 1:
            tensor.normal_(0, 1.3 / tensor[0].numel() ** 0.5)
        elif not name.endswith("initialized"):
            tensor.normal_(name.endswith("weight"), 0.01 if name.endswith("conv.bias") else 0.1)
    model.save_pretrained(folder)
    return folder


def small_mimi(folder, seed):
    import transformers

    config = transformers.MimiConfig(
        hidden_size=32,
        num_filters=4,
        codebook_size=32,
        codebook_dim=8,
        vector_quantization_hidden_dimension=8,
        num_quantizers=8,
        upsample_groups=32,
        num_hidden_layers=2,
        intermediate_size=48,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=16,
        sliding_window=50,
    )
    return _save_randomised(transformers.MimiModel(config), folder, seed)


def random_dac(folder, encoder_width=4, decoder_width=32, codebook_size=32):
    """With the 16 kHz model's strides and levels. Its widths are 64 and 1536, with 1024 codes."""
    import torch
    import transformers

    config = transformers.DacConfig(
        encoder_hidden_size=encoder_width,
        decoder_hidden_size=decoder_width,
        downsampling_ratios=[2, 4, 5, 8],
        n_codebooks=12,
        codebook_size=codebook_size,
    )
    torch.manual_seed(0)
    model = transformers.DacModel(config)
    for name, tensor in model.state_dict().items():
        if name.endswith("alpha"):
            tensor.uniform_(0.5, 2)
        else:
            inputs = 2 * len(tensor) if "conv_t" in name else tensor[0].numel()
            tensor.normal_(0, 0.02 if name.endswith("bias") else 0.6 / inputs**0.5)
    model.save_pretrained(folder)
    return folder


def small_encoder(folder, seed):
    import transformers

    config = transformers.Wav2Vec2BertConfig(
        hidden_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        intermediate_size=48,
        output_hidden_size=32,
    )
    return _save_randomised(transformers.Wav2Vec2BertModel(config), folder, seed)


def random_encodec(folder, **sizes):
    """With no `sizes`, at the 24 kHz model's, which are transformers' defaults."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.EncodecModel(transformers.EncodecConfig(**sizes))
    for name, tensor in model.state_dict().items():
        if name.endswith("original0"):
            tensor.uniform_(0.6, 1.2)
        elif name.endswith("codebook.embed"):
            tensor.normal_(0, 0.1)
    model.save_pretrained(folder)
    return folder


def random_wav2vec2(folder, kind, **settings):
    import transformers

    config = getattr(transformers, f"{kind}Config")(**settings)
    transformers.Wav2Vec2FeatureExtractor(do_normalize=kind != "Hubert").save_pretrained(folder)
    return _save_randomised(getattr(transformers, f"{kind}Model")(config), folder, seed=0)


def token_layout(stage, layout, frames=12, codec_rate=Fraction(25, 2), size=8, given_levels=0):
    streams = {
        "semantic": Stream(Fraction(25), 1, size, "s"),
        "acoustic": Stream(Fraction(codec_rate), 5, size, "a"),
    }
    rate = streams["semantic" if stage == "semantic" else "acoustic"].frame_rate
    return TaskConfig(stage, layout, 2, given_levels=given_levels).tokens(streams, frames / rate)


def stage_spec(tokens, dtype="float32", width=32, **network):
    mean_duration = 1.7 if tokens.stage == "semantic" else 1.0
    return StageSpec(
        tokens, TransformerConfig(2, width, 4, 2 * width, **network), dtype, mean_duration=mean_duration
    )


def soundstorm_spec(flat, frames=12, width=32, heads=4, size=8, **network):
    """The paper's form on semantic tokens, or the flat one on the first of five levels."""
    tokens = token_layout("soundstorm", "aligned", frames, size=size, given_levels=int(flat))
    return SoundStormSpec(
        tokens, TransformerConfig(2, width, heads, 2 * width, **network), "float32", 1e-4, flat=flat
    )


def random_stage(spec, seed=0):
    """With every weight disturbed, so that none is zero and the logits are far from flat."""
    stage, rng = jax.jit(lambda: spec.build(nnx.Rngs(seed)))(), np.random.default_rng(seed)
    disturbed = {name: np.asarray(x) + rng.normal(0, 0.1, x.shape) for name, x in weights_of(stage).items()}
    return with_weights(stage, jax.device_put({name: x.astype(np.float32) for name, x in disturbed.items()}))


def random_tokens(tokens, frames, rng):
    """A segment that lasts `frames` of the target's stream."""
    streams = tokens.streams
    lengths = {name: -(-frames * stream.frame_rate // tokens.frame_rate) for name, stream in streams.items()}
    return {name: rng.integers(s.size, size=(lengths[name], s.levels)) for name, s in streams.items()}


def train_command(stage, records, model_dir, steps, *more):
    files = [f"--gin_file={name}.gin" for name in (f"models/{stage}", "sizes/tiny", "runs/pretrain")]
    places = [f"--gin.RECORDS_DIR={records}", f"--gin.MODEL_DIR={model_dir}", f"--gin.TRAIN_STEPS={steps}"]
    return ["train", *files, *places, *SMALLEST, *more]


def weights(model_dir, step=None):
    return checkpoints.find(model_dir, step).read("weights")


def with_faults(**variables):
    """The environment in which --import_module=faults does what the variables say."""
    return os.environ | {"PYTHONPATH": str(ROOT / "tests")} | {k: str(x) for k, x in variables.items()}


def in_new_process(*arguments, **options):
    command = [sys.executable, "-m", "audiolm_jax", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def small_recogniser(folder):
    """A CTC model that hears random letters."""
    import transformers

    (folder / "vocab.json").write_text(json.dumps({x: n for n, x in enumerate(["<pad>", "|", *"ABCDE"])}))
    config = transformers.Wav2Vec2Config(
        vocab_size=7,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=(8, 8),
        conv_stride=(40, 40),
        conv_kernel=(40, 40),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    )
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer).save_pretrained(folder)
    model = transformers.Wav2Vec2ForCTC(config)
    del model.wav2vec2.masked_spec_embed  # as in the published model
    return _save_randomised(model, folder, seed=0)


def put_stages(bundle, models):
    """Writes models into a bundle's folder, in the place of any of the same stage."""
    path = bundle / bundles.MANIFEST
    stages = documents.read(path, bundles.BundleManifest).stages if path.exists() else {}
    for model in models:
        name = model.spec.tokens.stage
        fingerprint = bundles.write_weights(bundle, name, jax.device_get(weights_of(model)))
        stages[name] = bundles.BundledStage(
            documents.to_json(model.spec), 0, fingerprint, bundles.Sampling(1), []
        )
    bundles.write_manifest(bundle, stages)
    return bundle


def random_bundle(folder, semantic_dir, codec_dir, *stages, **task):
    """Of untrained stages over three levels, two of them coarse."""
    semantic, codec = load_semantic(semantic_dir), load_codec(codec_dir)
    semantic.save(folder / bundles.SEMANTIC_TOKENIZER)
    codec.save(folder / bundles.CODEC)
    streams = {
        "semantic": Stream(semantic.exact_frame_rate, 1, semantic.clusters, semantic.fingerprint),
        "acoustic": Stream(codec.exact_frame_rate, 3, codec.codebook_size, codec.fingerprint),
    }
    layouts = [TaskConfig(name, coarse_levels=2, **task).tokens(streams, Fraction(2)) for name in stages]
    network = TransformerConfig(1, 16, 2, 16)
    specs = [
        (SoundStormSpec if x.stage == "soundstorm" else StageSpec)(x, network, "float32") for x in layouts
    ]
    return put_stages(folder, map(random_stage, specs))
