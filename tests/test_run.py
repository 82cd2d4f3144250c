"""The whole path, on one clip that every stage learns by heart."""

import functools
import json
import logging
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from builders import SMALLEST, in_new_process, melody, put_stages, small_mimi, train_command, write_corpus
from flax import nnx

import audiolm_jax
from audiolm_jax import audio
from audiolm_jax.cli.main import execute
from audiolm_jax.data.tasks import Task, TaskConfig
from audiolm_jax.errors import UserError
from audiolm_jax.generation.parts import Parts
from audiolm_jax.models.layout import AUTOREGRESSIVE, STAGES
from audiolm_jax.pipeline.train import stored_spec
from audiolm_jax.storage import checkpoints
from audiolm_jax.storage.records import Records

STEPS = 200
EITHER = pytest.mark.parametrize("acoustic", ["soundstorm", "autoregressive"])


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("one"), [2]) / "clip0.wav"


@pytest.fixture(scope="module")
def command(clip, encoder_dir, codec_dir):
    settings = {
        "SemanticConfig.encoder": encoder_dir,
        "SemanticConfig.layer": 2,
        "SemanticConfig.clusters": 16,
        "SemanticConfig.dtype": "float32",
        "RunConfig.codec": codec_dir,
        "RunConfig.stages": STAGES,
        "RunConfig.levels": 6,
        "RunConfig.least_fidelity": 0,
        "RunConfig.too_little": {},
        "RunConfig.sample_seconds": 2,
        "StageConfig.crop_seconds": 2,
        "TRAIN_STEPS": STEPS,
        "soundstorm/BATCH_SIZE": 16,
        "LEARNING_RATE": 1e-2,
        "DROPOUT_RATE": 0,
        "coarse/StageConfig.dtype": "bfloat16",
    }
    return [
        "run",
        f"--audio={clip.parent}",
        *SMALLEST,
        *(f"--gin.{name}={x}" for name, x in settings.items()),
    ]


@pytest.fixture(scope="module")
def out(command, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    execute([*command, f"--out={out}"])
    return out


@pytest.fixture(scope="module")
def model(out):
    return audiolm_jax.load(out / "bundle")


def files(folder):
    return {
        path: path.stat().st_mtime_ns
        for path in folder.rglob("*")
        if path.is_file() and path.name != "run.json"
    }


def test_a_run_leaves_its_parts(out):
    assert {path.name for path in out.iterdir()} == {
        "run.json",
        "semantic_tokenizer",
        "records",
        "models",
        "bundle",
        "samples",
    }
    assert [audio.duration(path) for path in (out / "samples").iterdir()] == [2] * 6
    assert {path.suffix for path in files(out / "bundle")} == {".json", ".safetensors", ".md"}
    assert not any(str(out.parent).encode() in path.read_bytes() for path in files(out / "bundle"))


def test_a_moved_bundle_gives_the_clip_s_own_tokens_in_a_new_process(out, tmp_path):
    script = (
        "import audiolm_jax, json, sys\n"
        "result = audiolm_jax.load('moved').generate(seconds=2, temperature=0, acoustic='autoregressive')\n"
        "heavy = sorted({'tensorflow', 'tensorflow_datasets', 'seqio', 'torch', 'gin'} & set(sys.modules))\n"
        "print(json.dumps([result.semantic[:50].tolist(), result.codes.tolist(), heavy]))"
    )
    shutil.copytree(out / "bundle", tmp_path / "moved")
    semantic, codes, heavy = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    records = Records(out / "records")
    assert semantic == records.tokens("semantic", "train", 0)[:, 0].tolist()
    # The last frames look ahead, at semantic tokens that go on where the clip ended.
    assert codes[:21] == records.tokens("acoustic", "train", 0)[:21].tolist()
    assert heavy == []


@EITHER
def test_acoustic_generation_says_the_clip_again(out, model, clip, acoustic):
    result = model.generate(semantic_from=clip, temperature=0, acoustic=acoustic)
    np.testing.assert_array_equal(result.codes, Records(out / "records").tokens("acoustic", "train", 0))


@pytest.mark.parametrize("name", STAGES)
def test_exported_equals_trained(out, name):
    checkpoint, task = (
        checkpoints.find(out / "models" / name),
        Task(Records(out / "records"), TaskConfig(name)),
    )
    trained = stored_spec(checkpoint).with_weights(checkpoint.read("weights"))
    batch, logits = task.tokens.batch(task.tiles("train", 1), 1), jax.jit(type(trained).target_logits)
    np.testing.assert_array_equal(logits(Parts(out / "bundle").stage(name), batch), logits(trained, batch))


def test_a_bundle_with_both_defaults_to_soundstorm(model):
    default, *each = (
        model.generate(seconds=1, temperature=(0, 3, 3)[: 2 + (x == "autoregressive")], acoustic=x).codes
        for x in (None, "soundstorm", "autoregressive")
    )
    assert [np.array_equal(default, codes) for codes in each] == [True, False]
    many, one = (model.generate(seconds=1, temperature=(0, 3), spread=1, passes=n).codes for n in (None, 1))
    assert not np.array_equal(many, one)


@EITHER
def test_the_output_opens_with_the_prompt_and_nothing_past_its_cut_leaks_in(model, codec_dir, acoustic):
    wave, generate = melody(3, 24000, seed=5), functools.partial(model.generate, acoustic=acoustic)
    whole = generate(audiolm_jax.Clip(wave, 24000), seconds=4.01, prompt_seconds=1)  # 2.5 times the context
    codec = audiolm_jax.load_codec(codec_dir)
    prompt = codec.encode(wave[: 12 * 1920], levels=6)
    assert (len(whole.wave), whole.sample_rate, whole.codes.shape) == (120_240, 24000, (63, 6))
    np.testing.assert_array_equal(whole.codes[:12], prompt)
    np.testing.assert_allclose(whole.wave[: 12 * 1920], codec.decode(prompt), atol=1e-5)
    np.testing.assert_array_equal(generate(audiolm_jax.Clip(wave[:24000], 24000), 4.01).wave, whole.wave)


@pytest.mark.parametrize(("acoustic", "top_k"), [("soundstorm", [0, 8]), ("autoregressive", [0, 8, 4])])
def test_prompts_of_unequal_length_in_a_batch_match_their_solo_runs(model, acoustic, top_k):
    prompts = [audiolm_jax.Clip(melody(0.3, 8000), 8000), None, audiolm_jax.Clip(melody(2.7, 44100), 44100)]
    options = {"seconds": 1, "temperature": 2, "top_k": top_k, "top_p": 0.99, "acoustic": acoustic}
    for prompt, together in zip(prompts, model.generate(prompts, seed=3, **options), strict=True):
        np.testing.assert_array_equal(together.wave, model.generate(prompt, seed=3, **options).wave)
        assert not np.array_equal(together.wave, model.generate(prompt, seed=4, **options).wave)


def test_the_command_writes_the_same_file_for_the_same_seed(out, clip, tmp_path):
    flags = ["generate", str(out / "bundle"), f"--prompt={clip}", "--seconds=1", "--temperature=2,3"]
    execute([*flags, "--seed=1", "--seed=2", f"--out={tmp_path / 'batch.wav'}"])
    result = in_new_process(*flags, "--seed=2", f"--out={tmp_path / 'alone.wav'}")
    assert result.returncode == 0, result.stderr
    first, second, alone = (
        (tmp_path / f"{name}.wav").read_bytes() for name in ("batch_0", "batch_1", "alone")
    )
    assert first != second == alone
    assert audio.duration(tmp_path / "alone.wav") == 3


def test_a_rerun_does_only_what_is_left(command, out, tmp_path, caplog):
    copy = shutil.copytree(out, tmp_path / "copy")
    before = files(copy)
    execute([*command, f"--out={copy}"])
    for flag, cause in (
        ("--gin.SemanticConfig.clusters=8", "clusters was 16"),
        ("--gin.fine/LAYOUT=paper", "layout was"),
    ):
        with pytest.raises(UserError, match=cause):
            execute([*command, f"--out={copy}", flag])
    assert files(copy) == before

    caplog.clear()
    with caplog.at_level(logging.INFO, "audiolm_jax"):
        execute([*command, f"--out={copy}", f"--gin.fine/TRAIN_STEPS={STEPS + 1}"])
    assert [line[:20].strip() for line in caplog.messages[0].splitlines()[1:]] == [
        "train fine",
        "export",
        "samples",
        "in all",
    ]
    assert [stage.step for stage in Parts(copy / "bundle").manifest.stages.values()] == [
        STEPS,
        STEPS,
        STEPS + 1,
        STEPS,
    ]
    changed = {path.relative_to(copy).parts[0] for path, _ in files(copy).items() - before.items()}
    assert changed == {"models", "bundle", "samples"}

    old = Parts(copy / "bundle").manifest.stages["fine"]
    shutil.rmtree(copy / "models/fine")
    execute([*command, f"--out={copy}", f"--gin.fine/TRAIN_STEPS={STEPS + 1}", "--gin.fine/RANDOM_SEED=1"])
    new = Parts(copy / "bundle").manifest.stages["fine"]
    assert new.step == old.step
    assert new.fingerprint != old.fingerprint


def test_the_paper_layout_goes_from_training_to_audio_of_exact_length(out, clip, tmp_path):
    for name in AUTOREGRESSIVE:
        execute(train_command(name, out / "records", tmp_path / name, 2, "--gin.LAYOUT=paper"))
    for name, what in (("coarse", "An aligned coarse stage"), ("soundstorm", "SoundStorm")):
        with pytest.raises(UserError, match=f"{what} needs durations"):
            execute(
                ["export", str(tmp_path / "semantic"), str(out / "models" / name), f"--out={tmp_path / 'b'}"]
            )
    execute(["export", *(str(tmp_path / name) for name in AUTOREGRESSIVE), f"--out={tmp_path / 'b'}"])
    result = audiolm_jax.load(tmp_path / "b").generate(clip, seconds=5)
    assert len(result.wave) == 7 * 24000
    np.testing.assert_array_equal(result.codes[:25], Records(out / "records").tokens("acoustic", "train", 0))


def test_bundles_of_some_stages_do_what_those_can(out, model, clip, tmp_path):
    def bundle(*names):
        execute(
            [
                "export",
                *(str(out / "models" / n) for n in names),
                f"--step={STEPS}",
                f"--out={tmp_path / names[0]}",
            ]
        )
        return audiolm_jax.load(tmp_path / names[0])

    coarse = bundle("coarse")
    said, whole = (
        each.generate(semantic_from=clip, seed=2, acoustic="autoregressive") for each in (coarse, model)
    )
    np.testing.assert_array_equal(said.codes, whole.codes[:, :4])
    with pytest.raises(UserError, match="no semantic stage"):
        coarse.generate()
    with pytest.raises(UserError, match="no soundstorm stage"):
        coarse.generate(semantic_from=clip, acoustic="soundstorm")
    assert bundle("semantic", "coarse").generate(clip, seconds=1).codes.shape == (38, 4)
    with pytest.raises(UserError, match="no coarse stage"):
        bundle("fine")
    assert not (tmp_path / "fine/semantic_tokenizer").exists()


def test_a_flat_soundstorm_takes_its_first_level_from_audio_or_from_a_coarse_stage(
    out, model, clip, tmp_path
):
    flags = [
        "--gin.SoundStormConfig.levels=3",
        "--gin.StageConfig.crop_seconds=1",
        "--gin.TrainerConfig.sample_period=2",
    ]
    execute(train_command("soundstorm_flat", out / "records", tmp_path / "flat", 2, *flags))
    assert list(tmp_path.glob("flat/samples/events.*"))
    execute(["export", str(tmp_path / "flat"), f"--out={tmp_path / 'alone'}"])
    assert not (tmp_path / "alone/semantic_tokenizer").exists()
    alone, true = (
        audiolm_jax.load(tmp_path / "alone"),
        Records(out / "records").tokens("acoustic", "train", 0),
    )
    said = alone.generate(clip, semantic_from=clip)
    assert (said.codes.shape, said.semantic.shape, len(said.wave)) == ((50, 3), (0,), 4 * 24000)
    np.testing.assert_array_equal(said.codes[:25], true[:, :3])
    np.testing.assert_array_equal(said.codes[25:, 0], true[:, 0])
    with pytest.raises(UserError, match="no coarse stage, so it needs semantic_from"):
        alone.generate()
    flat = audiolm_jax.soundstorm.load(tmp_path / "alone")
    assert audiolm_jax.soundstorm.generate(flat, true[None, :, 0]).shape == (1, 3, 25)
    with pytest.raises(UserError, match="no flat SoundStorm"):
        audiolm_jax.soundstorm.load(out / "bundle")

    others = (str(out / "models" / name) for name in AUTOREGRESSIVE)
    execute(["export", *others, str(tmp_path / "flat"), f"--out={tmp_path / 'all'}"])
    codes = audiolm_jax.load(tmp_path / "all").generate(clip, seconds=1, temperature=0).codes
    assert codes.shape == (38, 3)
    np.testing.assert_array_equal(
        codes[:, 0], model.generate(clip, 1, temperature=0, acoustic="autoregressive").codes[:, 0]
    )


@pytest.mark.parametrize("name", STAGES)
def test_diagnose_names_an_untrained_stage(out, clip, name, tmp_path, capsys):
    bundle = shutil.copytree(out / "bundle", tmp_path / "bundle")
    trained = Parts(bundle).stage(name)
    untrained = jax.jit(lambda: trained.spec.build(nnx.Rngs(0)))()
    untrained.unigram = trained.unigram
    execute(["diagnose", str(put_stages(bundle, [untrained])), str(clip), "--json", "--temperature=0"])
    found = json.loads(capsys.readouterr().out)
    assert found["weakest"] == name
    assert [x["percent_saved"] > 50 for x in found["stages"].values()] == [x != name for x in STAGES]
    # The rungs that the stage has no part in are as good as the true codes.
    rungs = {path.removesuffix(".wav").split("_")[-1]: audio.read_clip(path).wave for path in found["rungs"]}
    assert list(rungs) == ["original", "codec", "fine", "soundstorm", "coarse", "semantic"]
    spoilt = {x for x in ("fine", "soundstorm", "coarse") if not np.array_equal(rungs[x], rungs["codec"])}
    assert spoilt == {"fine": {"fine", "coarse"}, "semantic": set()}.get(name, {name})


def test_an_acoustic_only_stage_learns_the_clip_with_no_semantic_tokens(command, out, clip, tmp_path):
    copy = shutil.copytree(out, tmp_path / "copy")
    shutil.rmtree(copy / "models/coarse")
    flags = [flag for flag in command if "soundstorm" not in flag]
    execute(
        [
            *flags,
            f"--out={copy}",
            "--gin.RunConfig.stages=('coarse', 'fine')",
            "--gin.coarse/StageConfig.acoustic_only=True",
        ]
    )
    assert not (copy / "bundle/semantic_tokenizer").exists()
    assert not (copy / "samples/acoustic.wav").exists()
    model, true = audiolm_jax.load(copy / "bundle"), Records(out / "records").tokens("acoustic", "train", 0)
    np.testing.assert_array_equal(model.generate(seconds=2, temperature=0).codes, true)
    np.testing.assert_array_equal(model.generate(clip, 1, prompt_seconds=1, temperature=0).codes, true)
    with pytest.raises(UserError, match="acoustic-only"):
        model.generate(semantic_from=clip)


def test_parts_that_do_not_belong_together_are_refused(out, records_dir, semantic_dir, tmp_path):
    semantic, coarse, fine = (str(out / "models" / name) for name in AUTOREGRESSIVE)
    execute(train_command("semantic", records_dir, tmp_path / "other", 1))
    other_codec = small_mimi(tmp_path / "codec", seed=1)
    for arguments, cause in [
        ([semantic, coarse, "--step=7"], f"no checkpoint of step 7, only of {STEPS}"),
        ([semantic, coarse, fine, fine], "both fine stages"),
        ([semantic, coarse, str(tmp_path)], "holds no checkpoint"),
        ([str(tmp_path / "other"), coarse, fine], "different semantic tokenizers"),
        (
            [semantic, coarse, fine, f"--semantic={semantic_dir}"],
            "not the tokenizer that the stages were trained on",
        ),
        (
            [semantic, coarse, fine, f"--codec={other_codec}"],
            "not the tokenizer that the stages were trained on",
        ),
    ]:
        with pytest.raises(UserError, match=cause):
            execute(["export", *arguments, f"--out={tmp_path / 'bundle'}"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["codec", "other"]

    bundle = shutil.copytree(out / "bundle", tmp_path / "bundle")
    shutil.copy(bundle / "coarse.safetensors", bundle / "fine.safetensors")
    put_stages(bundle, [])  # so that the sizes are right
    with pytest.raises(UserError, match="not hold the weights that were exported"):
        audiolm_jax.load(bundle).generate(acoustic="autoregressive")
    shutil.copytree(other_codec, bundle / "codec", dirs_exist_ok=True)
    put_stages(bundle, [])
    with pytest.raises(UserError, match="not the tokenizer"):
        audiolm_jax.load(bundle).generate(acoustic="autoregressive")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--prompt=missing.wav"], "missing.wav as audio: no such file"),
        (["--prompt=blip.wav"], "too short"),
        (["--prompt=blip.wav", "--prompt-seconds=3"], "less than the 3 s"),
        (["--prompt=blip.wav", "--out=blip.wav"], "overwrite the input"),
        (["--prompt-seconds=3"], "there is none"),
        (["--seconds=0"], "Bad seconds"),
        (["--seconds=nan"], "Bad seconds"),
        (["--seconds=1e9"], "3600"),
        (["--seed=-1"], "Bad seed"),
        (["--top-p=0"], "top_p"),
        (["--temperature=1,1,1"], r"one for each of the 2 stages \(semantic, soundstorm\)"),
        (["--passes=0"], "Bad passes"),
        (["--passes=2,2,2,2,2,2,2"], "generates 6 levels"),
        (["--passes=4", "--acoustic=autoregressive"], "passes are SoundStorm's"),
        (["--out=a.txt"], "must end in"),
    ],
)
def test_bad_requests_write_nothing(out, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    audio.write_audio("blip.wav", melody(0.05, 16000), 16000)
    before = files(tmp_path)
    with pytest.raises(UserError, match=cause):
        execute(["generate", str(out / "bundle"), "--out=a.wav", *flags])
    assert files(tmp_path) == before


def test_bad_folders_leave_nothing_behind(command, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "junk").mkdir()
    (tmp_path / "junk/a.wav").write_text("hello")
    for flag, cause in [
        (f"--audio={tmp_path / 'missing'}", "does not exist"),
        (f"--audio={tmp_path / 'empty'}", "no audio files"),
        (f"--audio={tmp_path / 'junk'}", "No file .* can be read"),
        ("--gin.SemanticConfig.clusters=51", "the audio gave 50"),
        ("--gin.RunConfig.levels=4", "COARSE_LEVELS"),
        ("--gin.SoundStormConfig.given_levels=5", "gives 4 levels; the soundstorm one takes 5"),
        ("--gin.semantic/LAYOUT=paper", "needs durations"),
        (f"--out={tmp_path / 'junk'}", "not an empty folder"),
    ]:
        with pytest.raises(UserError, match=cause):
            execute([*command, f"--out={tmp_path / 'out'}", flag])
        assert list(files(tmp_path)) == [tmp_path / "junk/a.wav"]
        assert not list(tmp_path.rglob("run.json"))


def test_an_error_is_one_sentence_and_a_failing_exit(tmp_path):
    result = in_new_process("generate", "nowhere", "--out=a.wav", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert (
        result.stderr == "audiolm: Cannot open nowhere as bundle: there is no such folder. Check the path.\n"
    )
