"""Tokenizers that this project trains: in a run, alone, killed, and on several devices."""

import json
import os
import re
import shutil
import signal
import sys

import numpy as np
import pytest
from builders import ROOT, SMALLEST, in_new_process, melody, slow, weights, with_faults

import audiolm_jax
from audiolm_jax import audio
from audiolm_jax.cli.main import execute
from audiolm_jax.data import abx_items
from audiolm_jax.data.audio_crops import AudioCrops
from audiolm_jax.data.corpus import scan
from audiolm_jax.data.loader import Share
from audiolm_jax.errors import UserError
from audiolm_jax.models.soundstream import SoundStreamTraining
from audiolm_jax.storage.pretrained import Pretrained
from audiolm_jax.storage.records import Records
from audiolm_jax.tokenizers import registry
from audiolm_jax.tokenizers.semantic import load_semantic
from audiolm_jax.tokenizers.semantic_decoder import SemanticCodec
from audiolm_jax.tokenizers.soundstream import SoundStreamConfig
from audiolm_jax.training import logs

RECIPES = {"codec": "small_soundstream", "encoder": "small_w2v_bert"}
BOTH = {"TRAIN_STEPS": 6, "BATCH_SIZE": 4, "OptimizerConfig.warmup_steps": 0, "TrainerConfig.log_period": 1}
BOTH |= {"TrainerConfig.checkpoint_period": 2, "TrainerConfig.lease_seconds": 1}
SETTINGS = {
    "codec": BOTH
    | {
        "SoundStreamConfig.fold": 80,
        "SoundStreamConfig.strides": (4,),
        "SoundStreamConfig.channels": 8,
        "SoundStreamConfig.width": 8,
        "SoundStreamConfig.levels": 3,
        "SoundStreamConfig.codes": 8,
        "SoundStreamTraining.dtype": "float32",
        "SoundStreamTraining.adversarial_after": 6,
        "TrainerConfig.sample_period": 6,
    },
    "encoder": BOTH
    | {
        "TransformerConfig.layers": 1,
        "TransformerConfig.width": 16,
        "TransformerConfig.mlp_width": 16,
        "W2vBertConfig.channels": (2, 2),
        "W2vBertTraining.codes": 8,
        "W2vBertTraining.dtype": "float32",
    },
}


def gin(settings, scope=""):
    return [f"--gin.{scope}{name}={x}" for name, x in settings.items()]


@pytest.fixture(scope="module")
def run(corpus_dir):
    settings = {"TRAIN_STEPS": 2, "SemanticConfig.clusters": 8, "SemanticConfig.layer": 2}
    settings["RunConfig.least_fidelity"] = 0
    own = [flag for name in SETTINGS for flag in gin(SETTINGS[name], f"{name}/")]
    scoped = gin({"semantic/TRAIN_STEPS": 2, "coarse/TRAIN_STEPS": 2, "RunConfig.sample_seconds": 5})
    return ["run", "--recipe=tiny_piano", f"--audio={corpus_dir}", *SMALLEST, *gin(settings), *scoped, *own]


@pytest.fixture(scope="module")
def out(run, tmp_path_factory):
    out = tmp_path_factory.mktemp("scratch")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("audiolm_jax.storage.pretrained.huggingface_hub", None)  # nothing is downloaded
        execute([*run, f"--out={out}"])
    return out


@pytest.fixture
def train(corpus_dir, tmp_path):
    def command(name, **changes):
        places = {"AUDIO_DIR": corpus_dir, "MODEL_DIR": tmp_path / "model"}
        return ["train", f"--gin_file=recipes/{RECIPES[name]}.gin", *gin(SETTINGS[name] | places | changes)]

    return command


def test_a_run_goes_from_raw_audio_to_a_bundle_of_two_stages(out, run, corpus_dir, tmp_path, caplog):
    assert audio.duration(out / "samples/continuation.wav") == 5
    model = audiolm_jax.load(shutil.copytree(out / "bundle", tmp_path / "moved"))
    result = model.generate(corpus_dir / "clip3.wav", 1, prompt_seconds=4)
    prompt = audiolm_jax.load_codec(out / "codec").encode(audio.read_audio(corpus_dir / "clip3.wav", 16000))
    assert result.codes.shape == (250, 3)
    np.testing.assert_array_equal(result.codes[:200], prompt[:200])
    with caplog.at_level("INFO", "audiolm_jax"):
        execute([*run, f"--out={out}"])
    assert "Steps to go" not in caplog.text


@pytest.mark.parametrize("recipe", ["from_scratch", "tiny_piano"])
def test_the_recipes_as_they_ship_reach_their_first_step(recipe, corpus_dir, tmp_path, monkeypatch):
    monkeypatch.setattr("audiolm_jax.pipeline.run_tokenizers.pretrain", lambda *_: sys.exit("began"))
    with pytest.raises(SystemExit, match="began"):
        execute(["run", f"--recipe={recipe}", f"--audio={corpus_dir}", f"--out={tmp_path}"])


def test_the_logs_show_code_use_and_reconstructions(out):
    codec, encoder = (logs.read_metrics(out / "models" / name)[-1] for name in RECIPES)
    assert all(0 < codec[f"code_use_level_{level}"] <= 1 for level in range(3))
    assert 1 < encoder["code_perplexity"] <= 8
    assert any(b"reconstructed/0" in path.read_bytes() for path in (out / "models/codec").rglob("*tfevents*"))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("codec/TRAIN_STEPS=7", "other tokenizers"),
        ("RunConfig.levels=4", "other tokenizers"),
        ("SoundStreamConfig.levels=4", "nothing uses it"),
        ("codec/DROPOUT_RATE=0.1", "nothing uses it"),
        ("RunConfig.codec=elsewhere", "not both"),
        ("RunConfig.codec_recipe=None", "codec_recipe is not"),
        ("codec/AUDIO_DIR=elsewhere", "takes no codec/AUDIO_DIR"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(out, run, flag, message):
    with pytest.raises(UserError, match=message):
        execute([*run, f"--out={out}", f"--gin.{flag}"])


@pytest.mark.parametrize(
    ("flag", "message"), [("RunConfig.levels=4", "1 to 3"), ("SemanticConfig.layer=3", "no layer 3")]
)
def test_what_the_tokenizers_will_lack_is_refused_before_they_train(run, tmp_path, flag, message):
    with pytest.raises(UserError, match=message):
        execute([*run, f"--out={tmp_path}", f"--gin.{flag}"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["codec", slow("encoder")])
def test_killed_and_resumed_it_ends_on_the_same_weights_and_codebooks(out, train, tmp_path, name):
    killed = in_new_process(*train(name), "--import_module=faults", env=with_faults(KILL_IN_SAVE=4))
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    execute(train(name))
    np.testing.assert_equal(weights(tmp_path / "model"), weights(out / "models" / name))
    execute(["export", str(tmp_path / "model"), f"--out={tmp_path / 'own'}"])
    assert (tmp_path / "own/model.safetensors").read_bytes() == (
        out / name / "model.safetensors"
    ).read_bytes()


@pytest.mark.parametrize(
    ("name", "codebooks"), [("codec", "codebooks/vectors"), slow("encoder", "code_vectors")]
)
@pytest.mark.slow
def test_four_devices_give_the_codebooks_of_one(out, train, tmp_path, name, codebooks):
    result = in_new_process(*train(name), env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"})
    assert result.returncode == 0, result.stderr
    assert "on 4 " in result.stderr
    four, one = (weights(folder)[codebooks] for folder in (tmp_path / "model", out / "models" / name))
    np.testing.assert_allclose(four, one, atol=1e-3 * abs(one).max())


@pytest.mark.slow
def test_a_decoder_learns_from_semantic_tokens_and_their_residuals(
    out, train, tmp_path, corpus_dir, semantic_dir, monkeypatch
):
    changes = {"SEMANTIC_DIR": out / "semantic_tokenizer", "SoundStreamConfig.fold": 160}
    command = train("codec", **changes)
    execute([*command, "--gin_file=models/semantic_decoder.gin"])
    execute(["export", str(tmp_path / "model"), f"--out={tmp_path / 'decoder'}"])
    tokenizer, wave = load_semantic(out / "semantic_tokenizer"), melody(2, 16000)
    codec = SemanticCodec(Pretrained(tmp_path / "decoder"), tokenizer)
    codes, (features,) = codec.encode(wave), tokenizer.standard_features([wave])
    np.testing.assert_array_equal(codes[:, 0], tokenizer.encode_batch([wave])[0])
    errors = np.square(codec.output_vectors(3)[np.arange(3), codes].cumsum(1) - features[:, None]).mean(
        (0, 2)
    )
    assert errors[0] > errors[1] > errors[2]
    assert len(codec.decode(codes[:, :1])) == len(wave)
    with pytest.raises(UserError, match="another semantic tokenizer"):
        SemanticCodec(Pretrained(tmp_path / "decoder"), load_semantic(semantic_dir))

    flags = [f"--decoder={tmp_path / 'decoder'}", f"--audio={corpus_dir}", f"--out={tmp_path / 'eval'}"]
    items = [
        abx_items.Item(f"clip{file}", at / 4, at / 4 + 0.2, "ab"[at % 2], "x", "y", str(file))
        for file in range(2)
        for at in range(4)
    ]
    (tmp_path / "a.item").write_text(abx_items.as_text(items))
    flags += [f"--items={tmp_path / 'a.item'}", "--clips=1"]
    monkeypatch.setitem(sys.modules, "numba", None)  # ViSQOL would spend longer compiling than measuring
    execute(["eval", str(out / "bundle"), "--table=tokens", *flags])
    rows = json.loads((tmp_path / "eval/tokens.json").read_text())["rows"]
    first, residual = (rows[name]["cells"] for name in ("semantic", "semantic_residual"))
    assert (first["bit_rate"]["value"], residual["bit_rate"]["value"]) == (25 * 3, 25 * 3 * 3)
    assert all(1 <= cells["visqol"]["value"] <= 5 for cells in (first, residual))


def test_the_manual_s_own_codec_tokenizes(corpus_dir, semantic_dir, tmp_path, monkeypatch):
    (source,) = re.findall("```python\n(.*?)```", (ROOT / "docs/tokenizers.md").read_text(), re.DOTALL)
    monkeypatch.setattr(registry, "CODECS", dict(registry.CODECS))
    monkeypatch.setattr(sys, "argv", ["snippets.py", str(tmp_path / "codec")])
    exec(source, {"__name__": "__main__"})
    flags = [f"--audio={corpus_dir}", f"--semantic={semantic_dir}", f"--codec={tmp_path / 'codec'}"]
    execute(["tokenize", *flags, "--least-fidelity=0", f"--out={tmp_path / 'records'}"])
    codes = Records(tmp_path / "records").tokens("acoustic", "train", 0)
    assert codes.shape[1] == 12
    assert len(audiolm_jax.load_codec(tmp_path / "codec").decode(codes)) == 320 * len(codes)


def test_a_batch_of_crops_depends_on_the_seed_and_the_step_alone(corpus_dir):
    model = SoundStreamTraining(network=SoundStreamConfig(), crop_seconds=1, adversarial_after=20)

    def batches(steps, rows, seed=0):
        return list(AudioCrops(scan(corpus_dir), model, model.examples, seed).batches(steps, Share(rows, 4)))

    whole = batches(range(30), range(4))
    assert len({row.tobytes() for batch in whole for row in batch["wave"]}) == 120
    assert ["adversarial" in batch for batch in whole] == [False] * 20 + [True] * 10
    for part, batch in zip(batches(range(17, 30), range(2, 4)), whole[17:], strict=True):
        np.testing.assert_array_equal(part["wave"], batch["wave"][2:])
    assert (batches(range(1), range(4), seed=1)[0]["wave"] != whole[0]["wave"]).any()


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "parameters"), [("soundstream", 10e6), ("w2v_bert", 550e6)])
def test_the_paper_s_tokenizers_lower_for_v4_and_fit(recipe, parameters):
    result = in_new_process("plan", "--json", "--slice=v4-32", f"--gin_file=recipes/paper_{recipe}.gin")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["parameters"] > parameters
