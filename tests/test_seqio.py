"""seqio both ways, and mixtures of records."""

import functools

import numpy as np
import pytest
import seqio
import tensorflow as tf
from builders import train_command, weights

from audiolm_jax.cli.main import execute
from audiolm_jax.data.loader import Share
from audiolm_jax.data.seqio_feed import SeqioFeed, layout_without_records
from audiolm_jax.data.seqio_tasks import register_tasks
from audiolm_jax.data.tasks import Task, TaskConfig
from audiolm_jax.errors import UserError
from audiolm_jax.layers.stack import TransformerConfig
from audiolm_jax.models.layout import AUTOREGRESSIVE, PAD
from audiolm_jax.models.stage import StageSpec
from audiolm_jax.storage.records import Records
from audiolm_jax.training import logs
from benchmarks import made_up_records


def test_soundstorm_trains_on_its_own_seqio_task(records_dir, tmp_path):
    lengths = register_tasks(records_dir, coarse_levels=6, prefix="storm_", given_levels=1, levels=3)
    assert list(lengths) == ["storm_semantic", "storm_coarse", "storm_soundstorm"]
    assert lengths["storm_soundstorm"]["targets"] == 2 * lengths["storm_soundstorm"]["conditioning"]
    flags = ["given_levels=1", "levels=3"]
    flags = [*(f"--gin.SoundStormConfig.{x}" for x in flags), "--gin.MIXTURE_OR_TASK_NAME=storm_soundstorm"]
    execute(train_command("soundstorm", records_dir, tmp_path, 2, *flags))
    (row,) = logs.read_metrics(tmp_path)
    assert row["eval/loss_level_2"] == pytest.approx(row["eval/unigram_loss_level_2"], abs=0.3)


@pytest.mark.parametrize("stage", AUTOREGRESSIVE)
def test_a_stock_decoder_sees_the_trainer_s_tokens_and_weights(records_dir, stage):
    lengths = register_tasks(records_dir, prefix=f"{stage}_")[f"{stage}_{stage}"]
    task = Task(Records(records_dir), TaskConfig(stage, "paper"))
    examples = task.tiles("train", 100)
    batch = task.tokens.batch(examples, len(examples))
    model = StageSpec(task.tokens, TransformerConfig(1, 8, 1, 8), "float32").shapes_only()
    inputs, prefixes = np.asarray(model.decoder_inputs(batch)), model.prefix_lengths(batch)
    converted = seqio.get_dataset(
        f"{stage}_{stage}", lengths, seqio.DecoderFeatureConverter(pack=False), "train", shuffle=False
    )
    for theirs, ours, prefix, targets in zip(
        converted.as_numpy_iterator(), inputs, prefixes, batch["targets"], strict=True
    ):
        scored = prefix + np.flatnonzero(targets != PAD)
        np.testing.assert_array_equal(np.flatnonzero(theirs["decoder_loss_weights"]), scored)
        np.testing.assert_array_equal(theirs["decoder_target_tokens"][scored], targets[targets != PAD])
        np.testing.assert_array_equal(
            theirs["decoder_input_tokens"][: scored[-1] + 1], ours[: scored[-1] + 1]
        )


def test_a_mixture_draws_by_its_weights_and_covers_every_set(paper_records, records_dir, tmp_path):
    short = Records(made_up_records.write(tmp_path / "short", seconds=[1], seed=1))
    task = Task({Records(paper_records): 1, short: 3}, TaskConfig("fine", "paper"))
    assert np.mean([len(x["targets"]) == 400 for x in task.draws("train", 0, range(2000))]) == pytest.approx(
        0.75, abs=0.03
    )
    assert sum(len(x["targets"]) for x in task.tiles("validation", 100)) == (55 + 1) * 400
    with pytest.raises(UserError, match="cannot be mixed"):
        Task({short: 1, Records(records_dir): 1}, TaskConfig("fine"))

    def train(weight):
        sets = repr({str(paper_records): 1, str(short.root): weight})
        execute(train_command("semantic", sets, tmp_path / "m", 2, "--gin.StageConfig.crop_seconds=1"))

    train(3)
    with pytest.raises(UserError, match=r"records was .*0.75.* and is now .*0.5"):
        train(1)


def counting(name, start, generator=False, vocabulary=40, features=("targets",)):
    """A stock task, whose examples count upwards from random places."""

    def source(split, shuffle_files, seed=None):
        rows = [
            start + np.arange(n % 7, n % 7 + 3 + n % 9, dtype=np.int32)
            for n in range(60 if split == "train" else 5)
        ]
        if generator:
            data = tf.data.Dataset.from_generator(
                lambda: rows, output_signature=tf.TensorSpec([None], tf.int32)
            )
        else:
            data = tf.data.Dataset.from_tensor_slices(tf.ragged.constant(rows))
        return data.map(lambda x: dict.fromkeys(features, x))

    seqio.TaskRegistry.add(
        name,
        seqio.FunctionDataSource(source, ["train", "validation"]),
        dict.fromkeys(features, seqio.Feature(seqio.PassThroughVocabulary(vocabulary, eos_id=1))),
        preprocessors=[seqio.preprocessors.append_eos_after_trim],
    )
    return name


@functools.cache
def mixture():
    seqio.MixtureRegistry.add("both", [(counting("low", 2), 3), (counting("high", 20), 1)])
    return "both"


def stock_command(name, model_dir, steps, *more):
    settings = [
        f"--gin.MIXTURE_OR_TASK_NAME={name}",
        "--gin.TASK_FEATURE_LENGTHS={'targets': 10}",
        "--gin.OptimizerConfig.factors=constant",
    ]
    return train_command("semantic", None, model_dir, steps, *settings, *more)


def test_a_stock_mixture_trains_with_no_records_and_resumes_exactly(tmp_path):
    for folder, steps in (("whole", 40), ("halves", 15), ("halves", 40)):
        execute(stock_command(mixture(), tmp_path / folder, steps))
    np.testing.assert_equal(weights(tmp_path / "halves"), weights(tmp_path / "whole"))
    last = logs.read_metrics(tmp_path / "whole")[-1]
    assert last["eval/loss"] < last["eval/unigram_loss"] - 0.5
    with pytest.raises(UserError, match="no tokenizer to export"):
        execute(["export", str(tmp_path / "whole"), f"--out={tmp_path / 'bundle'}"])


@pytest.mark.parametrize("generator", [False, True])
def test_each_host_s_shard_goes_on_from_its_state(generator, caplog):
    name = counting(f"sharded_{generator}", 2, generator)
    tokens, shares = (
        layout_without_records(name, {"targets": 12}),
        [Share(range(3), 6, index, 2) for index in range(2)],
    )

    def read(steps, states=(), shares=shares):
        feeds = [SeqioFeed(name, tokens, seed=0) for _ in shares]
        read = [
            [b["targets"].tolist() for b in f.batches(steps, s, states)]
            for f, s in zip(feeds, shares, strict=True)
        ]
        return read, [feed.state() for feed in feeds]

    (whole, _), (_, states) = read(range(14)), read(range(5))
    with caplog.at_level("INFO", "audiolm_jax"):
        assert read(range(5, 14), states)[0] == [batches[5:] for batches in whole]
    assert ("cannot be saved" in caplog.text) == generator
    first, second = ({tuple(row) for batch in batches for row in batch} for batches in whole)
    assert (len(first) > 15, first & second) == (True, set())
    with pytest.raises(UserError, match="in 2 shards"):
        read(range(5, 14), states, [Share(range(6), 6)])


def test_a_task_over_records_trains_a_stage_that_exports(records_dir, tmp_path):
    register_tasks(records_dir, prefix="mine_")
    execute(
        train_command(
            "coarse",
            records_dir,
            tmp_path / "m",
            2,
            "--gin.LAYOUT=paper",
            "--gin.MIXTURE_OR_TASK_NAME=mine_coarse",
        )
    )
    execute(["export", str(tmp_path / "m"), f"--out={tmp_path / 'bundle'}"])
    task = Task(Records(records_dir), TaskConfig("coarse", "paper"))
    np.testing.assert_equal(
        SeqioFeed("mine_coarse", task.tokens, 0).examples("train", 99), task.tiles("train", 99)
    )


def test_a_task_that_does_not_fit_the_model_is_refused(records_dir, tmp_path):
    paper = "--gin.LAYOUT=paper"
    for stage, name, flags, cause in [
        ("semantic", counting("too_high", 15), [paper], "must be ids from 2 to 17"),
        ("semantic", "too_high", [], "no feature durations.*set LAYOUT to 'paper'"),
        (
            "coarse",
            counting("one_level", 2, features=("inputs", "targets")),
            [paper],
            "targets of one_level must be ids from 18",
        ),
        ("coarse", "to_high", [], "Did you mean too_high"),
    ]:
        with pytest.raises(UserError, match=cause):
            execute(
                train_command(
                    stage, records_dir, tmp_path / "m", 1, f"--gin.MIXTURE_OR_TASK_NAME={name}", *flags
                )
            )
    assert not (tmp_path / "m").exists()
