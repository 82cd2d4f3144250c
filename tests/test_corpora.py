import json

import numpy as np
import pytest
import tensorflow_datasets as tfds
from builders import melody
from libri_light import layout

from audiolm_jax import atomic, audio
from audiolm_jax.data import corpus, held_out, segments, shards
from audiolm_jax.data.corpus import scan
from audiolm_jax.data.recordings import AudioFile
from audiolm_jax.errors import UserError
from audiolm_jax.paths import location

GRID = 25


@pytest.fixture(scope="module")
def flac(tmp_path_factory):
    path = tmp_path_factory.mktemp("flac") / "a.flac"
    audio.write_audio(path, melody(12, 8000), 8000)
    return path.read_bytes()


def write(root, members):
    for name, content in members.items():
        atomic.write_bytes(root / name, content)
    return root


def every(found):
    return sorted((r for split in found.splits.values() for r in split), key=lambda r: r.source)


def sources(found):
    return {split: [r.source for r in recordings] for split, recordings in found.splits.items()}


def test_libri_light_s_sets_and_speakers(anywhere, flac):
    for speaker, subset in enumerate(["small", "medium", "large", "duplicate"]):
        write(anywhere, layout([(str(speaker), flac, [[0, 12]])], subset))
    for subsets, speakers in [
        (["unlab-600"], "0"),
        (["unlab-6k"], "01"),
        (["unlab-60k"], "012"),
        ([], "012"),
        (["duplicate"], "3"),
    ]:
        assert {r.speaker for r in every(scan(anywhere, subsets))} == set(speakers)
    with pytest.raises(UserError, match=r"no subset unlab60k. Did you mean unlab-60k"):
        scan(anywhere, ["unlab60k"])


def test_long_pauses_are_left_out_and_cut_libri_light_is_used_whole(tmp_path, flac):
    write(tmp_path, layout([("7", flac, [[1, 2], [3.5, 4], [9, 11.9]])]) | {"8/123/book_0000.flac": flac})
    cut, whole = every(scan(tmp_path))
    pieces = list(segments.pieces(whole.read(), GRID, longest_seconds=10))
    spans = [(p.offset, p.offset + p.steps) for p in pieces]
    assert (spans[0], spans[1][0], spans[-1][1]) == ((18, 107), 218, 300)
    assert sum(p.steps for p in pieces) == 89 + 82
    wave = audio.read_audio(whole.path, 8000)
    for piece, (start, stop) in zip(pieces, spans, strict=True):
        np.testing.assert_array_equal(piece.at(8000), wave[start * 320 : stop * 320])
    assert (cut.speaker, [p.steps for p in segments.pieces(cut.read(), GRID)]) == ("8", [300])


def test_librispeech_s_dev_sets_are_held_out_and_its_test_sets_left_out(anywhere, flac):
    names = [
        f"LibriSpeech/{subset}/{n}/5/{n}-5-0000.flac"
        for n, subset in enumerate(["train-clean-100", "dev-clean", "test-other"])
    ]
    write(
        anywhere,
        dict.fromkeys(names, flac) | {"LibriSpeech/dev-clean/1/5/1-5.trans.txt": b"1-5-0000 HELLO\n"},
    )
    found = scan(anywhere)
    assert sources(found) == {"train": names[:1], "validation": names[1:2]}
    assert found.splits["validation"][0].read()[1:3] == ("1", "HELLO")
    assert sources(scan(anywhere, ["test-other"]))["train"] == names[2:]


def test_any_name_in_a_folder_is_read(anywhere, flac):
    names = ["a [1] #2?.FLAC", "b/ü 100%*.flac"]
    found = every(scan(write(anywhere, dict.fromkeys([*names, ".hidden/c.flac"], flac))))
    assert [(r.source, audio.joined(r.read().blocks).seconds) for r in found] == [
        (name, 12) for name in names
    ]


def test_links_that_lead_nowhere_are_skipped(tmp_path, flac):
    for name, target in {"loop.flac": "loop.flac", "loop.txt": "loop.txt", "gone.flac": "nothing"}.items():
        (tmp_path / name).symlink_to(target)
    found = scan(write(tmp_path, {"a.flac": flac}))
    assert (sources(found)["train"], set(found.skipped)) == (["a.flac"], {"gone.flac", "loop.flac"})


def test_maestro_keeps_its_own_splits(tmp_path, flac):
    rows = [
        f'Bach,"Prelude, ""No. {n}""",{split},2004/{n}.wav,12'
        for n, split in enumerate(["test", "train", "validation"])
    ]
    table = "\n".join(["canonical_composer,canonical_title,split,audio_filename,duration", *rows])
    write(
        tmp_path / "maestro-v3.0.0",
        {f"2004/{n}.wav": flac for n in range(3)} | {"maestro-v3.0.0.csv": table.encode()},
    )
    for root in (tmp_path, tmp_path / "maestro-v3.0.0"):
        assert sources(scan(root)) == {"train": ["2004/1.wav"], "validation": ["2004/2.wav"]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'path,speaker,text\nä b.flac,7,"Yes, ""no"""\nsub/c.flac,8,\ngone.flac,9,'),
        (
            "a.CSV",
            '\ufeffMy corpus;;\r\nPath ;SPEAKER;Transcript\r\n;;\r\nä b.flac;7;"Yes, ""no"""\r\n'
            "\r\n sub/c.flac;8\r\ngone.flac",
        ),
        ("a.tsv", 'speaker_id\ttext\taudio\n7\tYes, "no"\tä b.flac\n8\t\tsub/c.flac\n9\t"open\tgone.flac\n'),
        (
            "a.jsonl",
            "\n".join(
                map(
                    json.dumps,
                    [
                        {"audio_filepath": "ä b.flac", "speaker": 7, "text": 'Yes, "no"'},
                        {"path": "sub/c.flac", "speaker": "8", "text": None, "offset": 0.0},
                        {"path": "gone.flac"},
                    ],
                )
            ),
        ),
    ],
)
def test_manifests_as_people_save_them(anywhere, flac, name, text):
    found = scan(write(anywhere, {"ä b.flac": flac, "sub/c.flac": flac, name: text.encode()}) / name)
    assert [(r.source, r.size, *r.read()[1:3]) for r in every(found)] == [
        ("sub/c.flac", len(flac), "8", None),
        ("ä b.flac", len(flac), "7", 'Yes, "no"'),
    ]
    assert list(found.skipped) == ["gone.flac"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"file,who\na.flac,7", "no header with one of the columns path"),
        (b"path,text\na.flac,Yes, no", "more cells than the header"),
        (b"path,text\na.flac,one\na.flac,two", "lists parts of a.flac"),
        (b"path,offset\na.flac,0.5", "lists parts of a.flac"),
        ("path\nä.flac".encode("cp1252"), "not UTF-8"),
    ],
)
def test_an_ambiguous_manifest_is_refused(tmp_path, content, cause):
    with pytest.raises(UserError, match=cause):
        scan(write(tmp_path, {"a.csv": content}) / "a.csv")


@pytest.mark.parametrize(
    ("file_format", "encoded"), [("tfrecord", False), ("array_record", False), ("tfrecord", True)]
)
def test_a_tfds_data_set_gives_its_audio_speakers_and_splits(tmp_path, file_format, encoded):
    paths = [tmp_path / f"{n}.wav" for n in range(4)]
    for n, path in enumerate(paths):
        audio.write_audio(path, melody(0.5, 8000, seed=n), 8000)
    waves = [audio.read_audio(path, 8000) for path in paths]
    sounds = paths if encoded else [(wave * 2**15).astype(np.int64) for wave in waves]
    rows = [(n, {"speech": sounds[n], "text": f"ü{n}", "speaker_id": n}) for n in range(4)]
    sound = tfds.features.Audio(
        sample_rate=8000, **({"file_format": "wav", "lazy_decode": True} if encoded else {})
    )
    builder = tfds.dataset_builders.store_as_tfds_dataset(
        "mine",
        "1.0.0",
        tfds.features.FeaturesDict({"speech": sound, "text": np.str_, "speaker_id": np.int64}),
        {"train": rows[:3], "dev_clean": rows[3:], "test": rows[:1]},
        data_dir=tmp_path / "tfds",
        file_format=file_format,
    )
    found = scan(location(builder.data_dir))
    assert sources(found) == {"train": ["train/0", "train/1", "train/2"], "validation": ["dev_clean/0"]}
    speakers = []
    for recording in [*every(found), *reversed(every(found))]:
        contents = recording.read()
        speakers.append(int(contents.speaker))
        assert contents.transcript == f"ü{contents.speaker}"
        np.testing.assert_array_equal(audio.joined(contents.blocks).wave, waves[speakers[-1]])
    assert (sorted(speakers[:4]), speakers[4:]) == ([0, 1, 2, 3], speakers[3::-1])


def test_a_corpus_the_size_of_unlab_60k_is_planned_from_a_few_headers(tmp_path, monkeypatch):
    rng, opened = np.random.default_rng(0), []
    speakers = (7400 * rng.random(22_000) ** 4).astype(int)  # a few readers have thousands of hours
    listing = {f"large/{speaker}/book/{n}.flac": 150_000_000 for n, speaker in enumerate(speakers)}
    monkeypatch.setattr(corpus.files, "listing", lambda *_: listing)
    monkeypatch.setattr(AudioFile, "seconds", lambda recording: opened.append(0) or 6000)
    found = scan(tmp_path)
    assert len(opened) <= 256
    assert 1 <= found.seconds_in(found.splits["validation"]) / held_out._MOST_SECONDS <= 2
    assert 1900 < len(shards.plan(found)) <= 2050


def test_a_failing_connection_is_not_taken_for_a_bad_file(bucket, flac, monkeypatch):
    (recording,) = every(scan(write(bucket, {"a.flac": flac})))

    def fail(*_):
        raise ConnectionError

    monkeypatch.setattr("gcsfs.core.GCSFile.read", fail)
    with pytest.raises(ConnectionError):
        shards.tokenize_shard([recording], {}, GRID)
