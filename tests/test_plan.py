import functools
import json
import math

import jax
import pytest
from builders import in_new_process, slow, soundstorm_spec, token_layout

from audiolm_jax import slices
from audiolm_jax.cli.main import execute
from audiolm_jax.errors import UserError
from audiolm_jax.layers.stack import TransformerConfig
from audiolm_jax.models.stage import StageSpec
from audiolm_jax.pipeline.plan import Workload
from audiolm_jax.training import logs, memory, steps
from audiolm_jax.training.config import TrainerConfig


def plan(*flags, status=0):
    result = in_new_process("plan", "--json", *flags)
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(("stage", "tokens"), [slow("semantic", 750), ("coarse", 2251), slow("fine", 1800)])
def test_the_paper_s_stages_lower_for_v4_and_fit(stage, tokens):
    found = plan("--slice=v4-32", f"--gin_file=recipes/paper_{stage}.gin")
    assert (found["chips"], found["tokens_per_step"]) == (16, 256 * tokens)
    assert 12 * found["parameters"] < found["bytes_per_chip"] < 32 * 2**30
    assert found["flops_per_step"] == pytest.approx(256 * tokens * 6 * (151e6 + 12 * 1024 * tokens), rel=0.01)
    assert found["days"] == pytest.approx(1e6 * found["flops_per_step"] / (16 * 275e12 * 0.35) / 86400)
    # Replicas only add up gradients. Anything more would be activations on the move.
    assert list(found["collectives"]) == ["all-reduce"]
    gradients = 4 * found["parameters"] * found["microbatches"]
    assert 1 <= found["collectives"]["all-reduce"]["bytes"] / gradients < 1.8
    assert (found["attention"], found["remat"]) == ("Pallas banded", False)


@pytest.mark.slow
def test_the_paper_s_soundstorm_lowers_for_v4_and_fits():
    found = plan("--slice=v4-32", "--gin_file=recipes/paper_soundstorm.gin")
    assert found["tokens_per_step"] == 256 * 1500 * 12
    assert found["parameters"] == pytest.approx(12 * 23 * 2**20 + 25 * 2**20, rel=0.01)
    assert list(found["collectives"]) == ["all-reduce"]


@pytest.mark.slow
def test_the_base_recipe_fits_one_gpu():
    found = plan("--slice=h100-1", "--gin_file=recipes/base.gin")
    assert {name: (x["tokens_per_step"], x["fits"]) for name, x in found.items()} == {
        "semantic": (32 * 750, True),
        "coarse": (64 * 125 * 4, True),
        "fine": (128 * 37 * 8, True),
    }


@pytest.mark.slow
def test_a_step_that_would_not_fit_fails():
    flags = [
        "--gin_file=recipes/paper_semantic.gin",
        "--gin.BATCH_SIZE=4096",
        "--gin.TrainerConfig.num_microbatches=1",
        "--gin.TrainerConfig.fsdp_size=8",
    ]
    found = plan("--slice=h100-8", *flags, status=2)
    assert found["bytes_per_chip"] > found["chip_bytes"]
    assert found["state_bytes_per_chip"] == pytest.approx(12 * found["parameters"] / 8, rel=0.01)
    assert "all-gather" in found["collectives"]


@pytest.mark.parametrize(
    ("stage", "layout", "frames"),
    [
        ("semantic", "aligned", 256),
        ("coarse", "paper", 128),
        ("fine", "aligned", 80),
        ("soundstorm", "flat", 40),
    ],
)
def test_flops_are_within_a_tenth_of_xla_s_count(stage, layout, frames, monkeypatch):
    monkeypatch.setattr(
        jax.lax, "scan", functools.partial(jax.lax.scan, unroll=True)
    )  # XLA counts a loop once
    if stage == "soundstorm":
        spec = soundstorm_spec(layout == "flat", frames, width=512, size=256)
    else:
        spec = StageSpec(
            token_layout(stage, layout, frames, size=256), TransformerConfig(2, 512, 8, 2048), "float32"
        )
    made = steps.make_steps(spec.build, TrainerConfig(1, 8))
    counted = (
        made.train.lower(*Workload.of_stage(spec).step_arguments(made, 8)).compile().cost_analysis()["flops"]
    )
    assert 8 * spec.training_flops() == pytest.approx(counted, rel=0.1)


@pytest.mark.slow
def test_memory_is_within_a_quarter_of_that_of_the_step_that_training_runs(
    paper_records, tmp_path, monkeypatch
):
    flags = [
        "--gin_file=recipes/paper_semantic.gin",
        "--gin_file=sizes/tiny.gin",
        "--gin.StageConfig.dtype=float32",
    ]
    fits, fitted = [], memory.fitted
    monkeypatch.setattr(memory, "fitted", lambda *x: fits.append(fitted(*x)) or fits[-1])
    execute(
        [
            "train",
            *flags,
            f"--gin.RECORDS_DIR={paper_records}",
            f"--gin.MODEL_DIR={tmp_path}",
            "--gin.TRAIN_STEPS=1",
        ]
    )
    found = plan("--slice=v5e-1", *flags)
    assert found["bytes_per_chip"] == pytest.approx(fits[0].bytes, rel=0.25)
    assert f"parameters: {found['parameters']}\n" in (tmp_path / "model-info.txt").read_text()


@pytest.mark.parametrize("stage", ["semantic", slow("coarse"), slow("fine")])
def test_a_paper_recipe_trains_at_the_tiny_size(paper_records, tmp_path, stage, caplog):
    flags = [
        f"--gin_file=recipes/paper_{stage}.gin",
        "--gin_file=sizes/tiny.gin",
        "--gin.TRAIN_STEPS=2",
        "--gin.BATCH_SIZE=1",
    ]
    with caplog.at_level("INFO", "audiolm_jax"):
        execute(
            [
                "train",
                *flags,
                "--gin.TrainerConfig.eval_examples=1",
                f"--gin.RECORDS_DIR={paper_records}",
                f"--gin.MODEL_DIR={tmp_path}",
            ]
        )
    (row,) = logs.read_metrics(tmp_path)
    assert row["loss"] == pytest.approx(math.log(1024), abs=0.5)
    assert "Unlike the paper: other tokenizer weights; layers 3, not 12; width 128" in caplog.text


def test_a_paper_recipe_refuses_other_rates(records_dir, tmp_path):
    with pytest.raises(UserError, match=r"12.5 Hz x 6 x 32, not 50 Hz x 12 x 1024.*TOKEN_RATES=any"):
        execute(
            [
                "train",
                "--gin_file=recipes/paper_fine.gin",
                f"--gin.RECORDS_DIR={records_dir}",
                f"--gin.MODEL_DIR={tmp_path}",
            ]
        )


def test_slices_count_chips_or_cores():
    names = ("v4-32", "v5p-32", "v5e-16", "v5litepod-16", "v6e-16", "H100-16")
    assert {slices.parse(name).chips for name in names} == {16}
    for name in ("v4-3", "v9-8", "v4", "v4-0", "v6e-99999"):
        with pytest.raises(UserError):
            slices.parse(name)
