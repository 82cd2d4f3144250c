"""From a Libri-Light tar to generated audio, with every path on the storage emulator."""

import signal

import numpy as np
import pytest
import tensorflow_datasets as tfds
from builders import in_new_process, melody, train_command, with_faults
from libri_light import layout, serving, tar

import audiolm_jax
from audiolm_jax import atomic, audio, files
from audiolm_jax.cli.main import execute
from audiolm_jax.data import shards
from audiolm_jax.data.seqio_audio import register_audio_task
from audiolm_jax.errors import UserError
from audiolm_jax.pipeline.beam import BeamRunner
from audiolm_jax.storage.records import SPLITS, Records, dataset_folder

STREAMS = ("semantic", "acoustic")


def by_id(records):
    return {
        segment.id: [records.tokens(name, split, at).tolist() for name in STREAMS]
        for split in SPLITS
        for at, segment in enumerate(records.segments(split))
    }


def test_from_a_tar_to_audio(bucket, encoder_dir, codec_dir, tmp_path, monkeypatch):
    flacs = []
    for speaker in range(4):
        audio.write_audio(tmp_path / "a.flac", melody(8, 16000, speaker), 16000)
        flacs.append((str(speaker), (tmp_path / "a.flac").read_bytes(), [[0.5, 2], [6.5, 8]]))
    with serving(tar(layout(flacs))) as server:
        execute(["download", "libri-light/small", *server.flags, f"--out={bucket / 'audio'}"])
    for name in files.listing(codec_dir):
        files.upload(codec_dir / name, bucket / "codec" / name)
    corpus = [f"--audio={bucket / 'audio'}", "--subset=unlab-600"]
    execute(
        [
            "fit-semantic",
            *corpus,
            f"--encoder={encoder_dir}",
            "--layer=2",
            "--clusters=16",
            "--dtype=float32",
            f"--out={bucket / 'semantic'}",
        ]
    )

    tokenize = [
        "tokenize",
        "--least-fidelity=0",
        *corpus,
        f"--semantic={bucket / 'semantic'}",
        f"--codec={bucket / 'codec'}",
        "--levels=6",
    ]
    faults = with_faults(SHARD_BYTES=1, KILL_AFTER_SHARDS=2)
    killed = in_new_process(*tokenize, f"--out={bucket / 'records'}", "--import_module=faults", env=faults)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    monkeypatch.setattr(shards, "_SHARD_BYTES", 1)
    tokenize_shard, calls = shards.tokenize_shard, []
    monkeypatch.setattr(shards, "tokenize_shard", lambda *x: calls.append(0) or tokenize_shard(*x))
    execute([*tokenize, f"--out={bucket / 'records'}"])
    plain = by_id(Records(bucket / "records"))
    assert (len(calls), len(plain)) == (2, 8)
    assert (
        tfds.builder_from_directory(dataset_folder(bucket / "records", "acoustic"))
        .info.splits["train"]
        .num_examples
        == 6
    )

    execute([*tokenize, f"--out={bucket / 'beam'}", "--beam=--runner=DirectRunner"])
    assert by_id(Records(bucket / "beam")) == plain
    task = register_audio_task("audio", bucket / "audio", bucket / "semantic", bucket / "codec", levels=6)
    served = (x for split in SPLITS for x in task.get_dataset(None, split, shuffle=False).as_numpy_iterator())
    assert {x["id"].decode(): [x[name].tolist() for name in STREAMS] for x in served} == plain

    execute(
        train_command(
            "coarse", bucket / "records", bucket / "coarse", 2, "--gin.StageConfig.crop_seconds=0.4"
        )
    )
    assert {"config.gin", "metrics.jsonl", "model-info.txt"} < {
        path.name for path in (bucket / "coarse").iterdir()
    }
    assert any((bucket / "coarse").glob("events.out.tfevents.*"))
    execute(["train", f"--gin_file={bucket / 'coarse/config.gin'}", "--gin.TRAIN_STEPS=2"])
    execute(["export", str(bucket / "coarse"), f"--out={bucket / 'bundle'}"])
    source = next((bucket / "audio").glob("small/0/*/*.flac"))
    execute(
        [
            "generate",
            str(bucket / "bundle"),
            f"--semantic-from={source}",
            "--seconds=2",
            f"--out={bucket / 'a.wav'}",
        ]
    )
    expected = audiolm_jax.load(bucket / "bundle").generate(semantic_from=source, seconds=2)
    np.testing.assert_allclose(
        audio.read_audio(bucket / "a.wav", 24000), expected.wave.clip(-1, 1), atol=1e-4
    )


def test_dataflow_s_options_pass_through_and_its_paths_must_be_in_buckets(bucket, tmp_path):
    flags = ["--runner=DataflowRunner", "--project=mine", "--max_num_workers=9", "--sdk_container_image=a b"]
    options = BeamRunner(flags, [], [bucket]).options.get_all_options(drop_default=True)
    assert (
        options.items()
        >= {
            "runner": "DataflowRunner",
            "project": "mine",
            "max_num_workers": 9,
            "sdk_container_image": "a b",
        }.items()
    )
    with pytest.raises(UserError, match="cannot reach"):
        BeamRunner(flags, [], [bucket, tmp_path])


def test_a_folder_whose_upload_was_cut_short_has_no_manifest_and_is_replaced(bucket, monkeypatch):
    def make(*names):
        with atomic.new_folder(bucket) as draft:
            for name in names:
                (draft / name).write_text(name)

    upload = files.upload
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            files, "upload", lambda source, target: 1 / (target.name != "z") and upload(source, target)
        )
        make("a.json", "old", "z")
    assert list(files.listing(bucket)) == ["old"]
    make("a.json", "new")
    assert sorted(path.name for path in bucket.iterdir()) == ["a.json", "new"]
    with pytest.raises(UserError, match="already exists"):
        make("b")


@pytest.mark.slow
def test_a_missing_bucket_is_one_sentence(records_dir):
    download = ["download", "maestro", "--url=http://127.0.0.1:9/unused", "--out=gs://nowhere/audio"]
    for command in (train_command("coarse", records_dir, "gs://nowhere/model", 1), download):
        result = in_new_process(*command)
        assert result.stderr == "audiolm: There is no bucket gs://nowhere. Create it, or check its name.\n"
        assert result.returncode == 2
