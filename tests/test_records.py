import collections
import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import seqio
import tensorflow_datasets as tfds
from builders import melody, small_mimi, write_corpus

from audiolm_jax import audio, load_codec
from audiolm_jax.cli.main import execute
from audiolm_jax.data import loader
from audiolm_jax.data.corpus import scan
from audiolm_jax.data.seqio_tasks import register_tasks
from audiolm_jax.data.statistics import unigram, unigram_losses
from audiolm_jax.data.tasks import Task, TaskConfig
from audiolm_jax.errors import UserError
from audiolm_jax.models.layout import AUTOREGRESSIVE, END, STAGES
from audiolm_jax.storage import riegeli
from audiolm_jax.storage.records import SPLITS, Records, dataset_folder
from audiolm_jax.tokenizers.mimi import Mimi
from audiolm_jax.tokenizers.semantic import load_semantic
from benchmarks import made_up_records


@pytest.fixture
def tokenize(semantic_dir, codec_dir):
    def run(audio, out, codec=codec_dir):
        execute(
            [
                "tokenize",
                "--least-fidelity=0",
                f"--audio={audio}",
                f"--semantic={semantic_dir}",
                f"--codec={codec}",
                "--levels=6",
                f"--out={out}",
            ]
        )
        return Records(out)

    return run


def all_tokens(records, name):
    return [
        records.tokens(name, split, at).tolist()
        for split in SPLITS
        for at in range(len(records.lengths(split)))
    ]


def test_records_hold_what_the_tokenizers_give(records_dir, corpus_dir, semantic_dir, codec_dir):
    records, semantic, codec = Records(records_dir), load_semantic(semantic_dir), load_codec(codec_dir)
    assert [len(records.segments(split)) for split in SPLITS] == [4, 1]
    for at, segment in enumerate(records.segments("train")):
        clip = audio.read_clip(corpus_dir / segment.source)
        assert segment.length == int(clip.seconds * 12.5)
        waves = [clip.on_grid(segment.length, records.manifest.grid_rate, rate) for rate in (16000, 24000)]
        np.testing.assert_array_equal(
            records.tokens("semantic", "train", at).T, semantic.encode_batch(waves[:1])
        )
        np.testing.assert_array_equal(records.tokens("acoustic", "train", at), codec.encode(waves[1], 6))


@pytest.mark.parametrize("name", ["semantic", "acoustic"])
def test_tfds_opens_the_records(records_dir, name):
    records, builder = Records(records_dir), tfds.builder_from_directory(dataset_folder(records_dir, name))
    examples = [example for split in SPLITS for example in builder.as_data_source(split)]
    assert [example["tokens"].tolist() for example in examples] == all_tokens(records, name)
    assert [e["id"].decode() for e in examples] == [s.id for split in SPLITS for s in records.segments(split)]
    assert examples[0]["tokens"].dtype == np.uint16


def test_an_interrupted_job_goes_on_and_gives_the_same_records(
    tokenize, corpus_dir, records_dir, tmp_path, monkeypatch
):
    encode, clips = Mimi.encode_batch, []

    def interrupted_once(codec, waves, levels):
        clips.append(len(waves))
        if len(clips) == 2:
            raise KeyboardInterrupt
        return encode(codec, waves, levels)

    monkeypatch.setattr(Mimi, "encode_batch", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        tokenize(corpus_dir, tmp_path)
    with pytest.raises(UserError, match="unfinished"):
        Records(tmp_path)
    assert all_tokens(tokenize(corpus_dir, tmp_path), "acoustic") == all_tokens(
        Records(records_dir), "acoustic"
    )
    assert clips == [4, 1, 1]


def test_unreadable_files_are_skipped_and_listed(tokenize, corpus_dir, tmp_path):
    folder = shutil.copytree(corpus_dir, tmp_path / "audio")
    (folder / "text.flac").write_text("not audio")
    (folder / "._clip0.wav").write_text("macOS leaves these")
    audio.write_audio(folder / "blip.wav", melody(0.01, 16000), 16000)
    records = tokenize(folder, tmp_path / "records")
    assert sum(len(records.segments(split)) for split in SPLITS) == 5
    listed = (tmp_path / "records/skipped.txt").read_text().splitlines()
    assert sorted(line.split(":")[0] for line in listed) == ["blip.wav", "text.flac"]


def test_records_take_no_other_audio_or_codec(tokenize, corpus_dir, records_dir, tmp_path):
    out = shutil.copytree(records_dir, tmp_path / "records")
    with pytest.raises(UserError, match="other audio files"):
        tokenize(write_corpus(tmp_path / "audio", [1, 2]), out)
    with pytest.raises(UserError, match="another tokenizer"):
        tokenize(corpus_dir, out, small_mimi(tmp_path / "codec", seed=1))
    assert all_tokens(Records(out), "acoustic") == all_tokens(Records(records_dir), "acoustic")


def test_many_speakers_are_held_out_whole(tmp_path):
    for speaker in range(25):
        for take in range(2):
            audio.write_audio(tmp_path / f"{speaker}-7-{take}.flac", melody(0.1, 8000), 8000)
        lines = f"{speaker}-7-0 FIRST\r\n{speaker}-7-1  SECOND ONE\r\n"
        (tmp_path / f"{speaker}-7.trans.txt").write_text(lines, encoding="utf-8-sig")
    splits = scan(tmp_path).splits.values()
    train, held_out = ({r.speaker for r in split} for split in splits)
    assert (len(train), len(held_out), train & held_out) == (23, 2, set())
    assert [r.read().transcript for split in splits for r in split if r.speaker == "3"] == [
        "FIRST",
        "SECOND ONE",
    ]


def test_crops_last_30_10_and_3_seconds(tokenize, tmp_path):
    records = tokenize(write_corpus(tmp_path / "audio", [31]), tmp_path / "records")
    assert [Task(records, TaskConfig(stage, "paper")).tokens.shapes for stage in AUTOREGRESSIVE] == [
        {"targets": (750,), "inputs": (0,)},
        {"targets": (125 * 4 + 1,), "inputs": (250,)},
        {"targets": (37 * 2,), "inputs": (37 * 4,)},
    ]


def test_both_streams_are_cropped_at_one_time_and_seconds_are_drawn_evenly(records_dir):
    records = Records(records_dir)
    task, drawn = Task(records, TaskConfig("coarse", crop_seconds=2.4)), collections.Counter()
    crops = {
        tuple(
            task.tokens.target.ids(records.tokens("acoustic", "train", at)[start : start + 30, :4]).ravel()
        ): (at, start)
        for at, length in enumerate(records.lengths("train"))
        for start in range(length)
    }
    for example in task.draws("train", 0, range(2000)):
        at, start = crops[tuple(example["targets"])]
        told = task.tokens.source.codes(example["conditioning"][1:-2]).ravel()
        np.testing.assert_array_equal(
            told, records.tokens("semantic", "train", at)[2 * start : 2 * start + 60, 0]
        )
        drawn[at] += len(told)
    share = np.array([drawn[at] for at in range(4)]) / records.lengths("train")
    np.testing.assert_allclose(share / share.mean(), 1, atol=0.12)


def test_a_batch_depends_on_its_seed_and_step_alone(records_dir):
    task = Task(Records(records_dir), TaskConfig("fine", crop_seconds=1))
    from_start, from_later, other_seed = (
        [
            batch["targets"].tolist()
            for batch in loader.RecordsFeed(task, seed).batches(steps, loader.Share(range(4), 4))
        ]
        for seed, steps in ((0, range(6)), (0, range(4, 6)), (1, range(4, 6)))
    )
    assert from_start[4:] == from_later != other_seed
    assert from_start[0] != from_start[1]


def test_the_unigram_loss_is_that_of_counted_frequencies(records_dir):
    records = Records(records_dir)
    task, codes = (
        Task(records, TaskConfig("fine")),
        [np.array(x)[:, 4:] for x in all_tokens(records, "acoustic")],
    )
    counts = np.array([np.bincount(level, minlength=32) + 1 for level in np.concatenate(codes[:4]).T])
    expected = -np.log(counts / counts.sum(1, keepdims=True))[[0, 1], codes[4]].mean(0)
    odds = unigram(task.tokens, task.tiles("train", 100))
    assert unigram_losses(task.tokens, odds, task.tiles("validation", 100)) == pytest.approx(
        {
            "unigram_loss": expected.mean(),
            "unigram_loss_level_4": expected[0],
            "unigram_loss_level_5": expected[1],
        }
    )


@pytest.mark.parametrize("layout", ["paper", "aligned"])
def test_seqio_tasks_equal_the_trainer_s(records_dir, layout):
    lengths = register_tasks(records_dir, layout, prefix=layout)
    for stage in STAGES:
        task, registered = (
            Task(Records(records_dir), TaskConfig(stage, "aligned" if stage == "soundstorm" else layout)),
            seqio.get_mixture_or_task(layout + stage),
        )
        served = registered.get_dataset(lengths[layout + stage], "train", shuffle=False).as_numpy_iterator()
        np.testing.assert_equal(list(served), task.tiles("train", 100))


def test_seqio_draws_new_crops_each_epoch_and_serves_a_stock_decoder(records_dir):
    lengths = register_tasks(records_dir, prefix="stock_")
    epochs = seqio.get_mixture_or_task("stock_fine").get_dataset(
        lengths["stock_fine"], "train", seed=0, num_epochs=4
    )
    examples = [tuple(example["targets"]) for example in epochs.as_numpy_iterator()]
    assert len(set(examples)) > len(examples) / 4
    converter = seqio.DecoderFeatureConverter(pack=False)
    for example in seqio.get_dataset(
        "stock_coarse", lengths["stock_coarse"], converter, "train"
    ).as_numpy_iterator():
        scored = example["decoder_target_tokens"][example["decoder_loss_weights"] == 1]
        assert (scored[-1], len(scored) % 4) == (END, 1)
        assert scored[:-1].min() >= 2 + 16


@pytest.mark.parametrize("seed", range(3))
def test_segments_of_any_length_read_back_across_block_headers(anywhere, seed):
    seconds = np.random.default_rng(seed).integers(1, 121, 12).tolist()
    records, rng = Records(made_up_records.write(anywhere, seconds, seed=seed)), np.random.default_rng(seed)
    for name, rate, levels in (("semantic", 25, 1), ("acoustic", 50, 12)):
        for at, length in enumerate(seconds):
            np.testing.assert_array_equal(
                records.tokens(name, "train", at), rng.integers(1024, size=(length * rate, levels))
            )


def test_positions_at_the_very_edges_of_blocks():
    content = np.random.default_rng(0).bytes(3 * 65512)
    file = b"".join(bytes(24) + content[at : at + 65512] for at in range(0, len(content), 65512))
    edges = [0, 1, 65511, 65512, 65513, 131023, 131024, 131025, len(content)]
    for start, stop in itertools.combinations(edges, 2):
        span = riegeli.span("", start, stop)
        assert riegeli.without_block_headers(file[span.start : span.stop], span.start) == content[start:stop]


def test_a_damaged_shard_is_named_and_tokenize_makes_it_again(tokenize, corpus_dir, records_dir, tmp_path):
    records = Records(shutil.copytree(records_dir, tmp_path / "records"))
    span = records.place("acoustic", "train", 0).span
    content = bytearray(Path(span.path).read_bytes())
    content[span.start] ^= 1
    Path(span.path).write_bytes(content)
    with pytest.raises(UserError, match=f"{span.path} is missing or damaged"):
        records.tokens("acoustic", "train", 0)
    Path(span.path).unlink()
    assert all_tokens(tokenize(corpus_dir, records.root), "acoustic") == all_tokens(
        Records(records_dir), "acoustic"
    )
