import subprocess
import sys
from pathlib import Path

import jax
import pytest
from builders import token_layout

from audiolm_jax import soundstorm
from audiolm_jax.cli.main import execute
from audiolm_jax.errors import UserError
from audiolm_jax.layers.weights import variables
from audiolm_jax.models.layout import STAGES
from audiolm_jax.models.stage import StageSpec
from audiolm_jax.pipeline import paper
from audiolm_jax.training.logs import parameter_count

PLACES = ["--gin.RECORDS_DIR=records", "--gin.MODEL_DIR=model", "--gin.TRAIN_STEPS=5"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def job_of(monkeypatch):
    """What `audiolm train` would be asked to do."""

    def parse(*flags, model="coarse", size="tiny", places=PLACES):
        jobs = []
        monkeypatch.setattr("audiolm_jax.pipeline.train.train", lambda job, text: jobs.append(job))
        names = (f"models/{model}", size and f"sizes/{size}", "runs/pretrain")
        files = [f"--gin_file={name}.gin" for name in names if name]
        execute(["train", *files, *places, *flags])
        return jobs[0]

    return parse


@pytest.fixture
def run_of(monkeypatch):
    def parse(*flags):
        calls = []
        monkeypatch.setattr("audiolm_jax.pipeline.run.run", lambda *arguments: calls.append(arguments))
        execute(["run", "--out=out", *flags])
        config, jobs = calls[0][2:4]
        return config, [job for job, _ in jobs.values()]

    return parse


@pytest.mark.parametrize(
    ("size", "millions"), [("tiny", 0.6), ("small", 19), ("paper", 151), ("paper_300m", 302)]
)
def test_sizes(job_of, size, millions):
    spec = StageSpec(token_layout("coarse", "paper"), job_of(size=size).model.network, "float32")
    assert parameter_count(variables(spec.shapes_only().transformer)) == pytest.approx(millions * 1e6, 0.02)


@pytest.mark.parametrize(
    "name", ["a", "/a/b c", "2027-01-04", "1e", "a#b", "ü'x", "../x=y", "2027", "a.b", "nan"]
)
@pytest.mark.parametrize("quoted", [False, True])
def test_a_bare_path_is_a_string(job_of, name, quoted):
    assert job_of(f"--gin.MODEL_DIR={repr(name) if quoted else name}").model_dir == Path(name)


def test_flags_win_over_files_and_later_over_earlier(job_of):
    Path("mine").mkdir()
    Path("runs").mkdir()  # gin alone would now fail to find runs/pretrain.gin
    Path("mine/a.gin").write_bytes(
        "# größer\r\ninclude 'b.gin'\r\nBATCH_SIZE = 2\r\nZ_LOSS = 0".encode("utf-8-sig")
    )
    Path("mine/b.gin").write_text("OptimizerConfig:\n  name = 'adafactor'\n  warmup_steps = 7\n")
    flags = ["--gin_bindings", "BATCH_SIZE = 3", "--gin.BATCH_SIZE=6", "--gin.DROPOUT_RATE=.25"]
    job = job_of(*flags, "--gin_search_paths=none,mine", "--gin_file=a.gin", "--gin.MODEL_DIR=~/x")
    assert (job.trainer.batch_size, job.model.z_loss, job.model.network.dropout_rate) == (6, 0, 0.25)
    assert (job.trainer.optimizer.name, job.trainer.optimizer.warmup_steps) == ("adafactor", 7)
    assert job.model_dir == Path.home() / "x"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--gin.TRAIN_STEP=3", "Did you mean TRAIN_STEPS"),
        ("--gin.batch_size=3", "Did you mean BATCH_SIZE"),
        ("--gin.TransformerConfig.layer=3", "Did you mean layers"),
        ("--gin.TranformerConfig.layers=3", "Did you mean TransformerConfig"),
        ("--gin.MODEL=@StageConfg()", "Did you mean StageConfig"),
        ("--gin.evl/TrainerConfig.batch_size=3", "nothing uses it. Did you mean TrainerConfig.batch_size"),
        ("--gin.RunConfig.levels=3", "nothing uses it"),
        ("--gin.BATCH_SIZE=%BATCH", "No value is set for BATCH"),
        ("--gin.BATCH_SIZE=%BATCH_SIZE", "refers to itself"),
        ("--gin.BATCH_SIZE=0", "batch_size: Input should be greater than 0"),
        ("--gin.BATCH_SIZE=many", "batch_size: .*integer"),
        ("--gin.BATCH_SIZE", "has no value"),
        ("--gin.LAYOUT=alined", "'paper' or 'aligned'"),
        ("--gin.MIXTURE_OR_TASK_NAME=fine", "coarse model cannot train on the fine task"),
        ("--gin.TransformerConfig.heads=5", "cannot be split into 5 heads"),
        ("--gin.OptimizerConfig.factors=constant*rsqrt", "no learning-rate factor 'rsqrt'"),
        ("--gin.MODEL_DIR=s3://bucket/x", "neither a local path nor gs://"),
        ("--gin.MODEL_DIR=gs://bucket/run#2", "none of"),
        ("--gin.RECORDS_DIR={'a': 1, 'b': 0}", "greater than 0"),
        ("--gin.TrainerConfig.num_partitions=3", "does not divide the 4 heads"),
        ("--gin.TrainerConfig.keep_period=300", "multiple of checkpoint_period"),
        ("--gin.TrainerConfig.logical_axis_rules=[('embd', 'data')]", "Did you mean embed"),
        ("--gin.TrainerConfig.logical_axis_rules=[('embed', 'x')]", "no mesh axis 'x'"),
        ("--gin_file=sizes/tyni.gin", "Did you mean sizes/tiny.gin"),
        ("--gin_bindings=BATCH_SIZE = (1,", "left open"),
        ("--gin_bindings=BATCH_SIZE 4", "Cannot read 'BATCH_SIZE 4'"),
        ("--import_module=no_such_module", "Cannot import no_such_module"),
    ],
)
def test_a_mistake_fails_at_once_in_one_line(job_of, flag, message):
    with pytest.raises(UserError, match=message) as error:
        job_of(flag)
    assert "\n" not in str(error.value)


def test_a_macro_that_another_binding_overrides_is_refused(job_of):
    assert job_of("--gin.TrainerConfig.batch_size=3").trainer.batch_size == 3
    with pytest.raises(UserError, match="BATCH_SIZE is set in the command line, but nothing uses it"):
        job_of("--gin.TrainerConfig.batch_size=3", "--gin.BATCH_SIZE=4")


def test_a_missing_macro_is_named(job_of):
    with pytest.raises(UserError, match="No value is set for TRAIN_STEPS"):
        job_of(places=PLACES[:2])


def test_an_imported_module_s_configurables_can_be_used(job_of):
    Path("my_module.py").write_text("import gin\n@gin.configurable\ndef double(x): return 2 * x\n")
    job = job_of("--import_module=my_module", "--gin.BATCH_SIZE=@double()", "--gin.double.x=21")
    assert job.trainer.batch_size == 42


def test_the_flat_model_file_has_the_defaults_of_the_public_function(job_of):
    streams = {"acoustic": paper.STREAMS_USED["acoustic"]}
    spec = job_of(model="soundstorm_flat", size=None).model.spec_without_records(streams, "float32")
    built = jax.eval_shape(soundstorm.build).spec
    for each in (spec, built):
        network = each.network
        assert (network.layers, network.width, network.heads, network.dropout_rate) == (12, 512, 8, 0.1)
        assert (each.flat, each.kernel, each.passes, network.mlp_width) == (True, 31, (16,), 2048)
        assert (each.tokens.target.columns, each.tokens.target.size) == (slice(1, 8), 1024)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--gin.LAYOUT=paper", "nothing uses it"),
        ("--gin.StageConfig.coarse_levels=2", "given_levels"),
        ("--gin_file=models/fine.gin", "one model file"),
        ("--gin.SoundStormConfig.passes=(4, 0)", "passes"),
    ],
)
def test_soundstorm_refuses_what_it_would_not_apply(job_of, flag, message):
    with pytest.raises(UserError, match=message):
        job_of(flag, model="soundstorm")


def test_the_soundstorm_recipe_has_two_stages_and_can_have_all_four(run_of):
    assert [job.model.name for job in run_of("--recipe=tiny_soundstorm")[1]] == ["semantic", "soundstorm"]
    every = run_of("--recipe=tiny_soundstorm", f"--gin.RunConfig.stages={STAGES[::-1]}")[1]
    assert every[:3] == run_of("--recipe=demo")[1]


@pytest.mark.parametrize("recipe", ["demo", "tiny", "base"])
def test_in_a_run_a_stage_s_scope_reaches_that_stage_alone(run_of, recipe):
    flags = [
        f"--recipe={recipe}",
        "--gin.TRAIN_STEPS=3",
        "--gin.coarse/TRAIN_STEPS=4",
        "--gin.RunConfig.levels=8",
    ]
    config, jobs = run_of(*flags, "--gin.fine/TransformerConfig.layers=9", "--gin_file=sizes/small.gin")
    assert [(job.trainer.train_steps, job.model.network.layers) for job in jobs] == [(3, 6), (4, 6), (3, 9)]
    assert config.levels == 8


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--gin.corse/TRAIN_STEPS=3", "Did you mean coarse/TRAIN_STEPS"),
        ("--gin.fine/RunConfig.levels=8", "nothing uses it"),
        ("--gin.soundstorm/TRAIN_STEPS=3", "RunConfig.stages has no soundstorm"),
        ("--gin.SoundStormConfig.kernel=3", "nothing uses it"),
        ("--gin.RunConfig.stages=('semantic', 'fine')", "coarse or soundstorm"),
        ("--gin.MODEL_DIR=x", "takes no MODEL_DIR"),
        ("--recipe=tyni", "demo, .*tiny"),
        ("--gin_file=models/coarse.gin", "no file of a single one"),
    ],
)
def test_a_run_refuses_what_it_would_not_apply(run_of, flag, message):
    with pytest.raises(UserError, match=message):
        run_of(flag)


def test_help_imports_no_slow_library():
    script = "import sys, audiolm_jax.cli.main as m; m.parse(['train']); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"jax", "numpy", "pydantic", "fsspec", "tqdm"} & set(imported) == set()
