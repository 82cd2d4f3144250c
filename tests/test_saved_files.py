"""Files as people really have them give the clean file's result, or a message that names the cause."""

import struct

import av
import numpy as np
import pytest
from builders import STORED, melody

from audiolm_jax import audio
from audiolm_jax.cli.gin_statements import Reader
from audiolm_jax.cli.main import execute, parse
from audiolm_jax.data.abx_items import Item, as_text, read_items
from audiolm_jax.data.corpus import listed
from audiolm_jax.errors import UserError


def chord(rate):
    time = np.arange(rate) / rate
    return (0.2 * np.sin(2 * np.pi * np.outer(time, [220, 530, 1700])).sum(1)).astype(np.float32)


def write(path, container, codec, rate, layout, cover=False):
    with av.open(str(path), "w", container) as file:
        stream = file.add_stream(codec, rate=rate, layout=layout)
        if cover:
            picture = file.add_stream("png", width=2, height=2)
            picture.cctx.pix_fmt, picture.disposition = "rgb24", av.stream.Disposition.attached_pic
            file.mux(
                picture.encode(av.VideoFrame.from_ndarray(np.zeros((2, 2, 3), np.uint8)))
                + picture.encode(None)
            )
        wave = chord(rate).repeat(av.AudioLayout(layout).nb_channels)
        frame = av.AudioFrame.from_ndarray(wave[None], format="flt", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        file.mux(stream.encode(frame) + stream.encode(None))
    return path


@pytest.mark.parametrize(
    ("name", "container", "codec", "rate", "layout", "cover"),
    [
        ("a.wav", "wav", "pcm_u8", 8000, "mono", False),
        ("A.WAV", "wav", "pcm_s24le", 96000, "5.1", False),
        ("a b.wav", "wav", "pcm_f64le", 44100, "stereo", False),
        ("日本語 ä.aiff", "aiff", "pcm_s16be", 22050, "stereo", False),
        ("really_flac.mp3", "flac", "flac", 48000, "7.1", False),
        ("really_mp3.wav", "mp3", "libmp3lame", 44100, "stereo", True),
        ("really_wav.m4a", "wav", "pcm_s32le", 32000, "mono", False),
        ("cover.flac", "flac", "flac", 44100, "stereo", True),
    ],
)
def test_the_same_sound_reads_alike_in_any_form(tmp_path, name, container, codec, rate, layout, cover):
    write(tmp_path / name, container, codec, rate, layout, cover)
    (recording,) = listed(tmp_path)
    wave = audio.joined(recording.read().blocks).at(16000)
    assert (len(wave), recording.seconds()) == (16000, pytest.approx(1, abs=0.06))
    np.testing.assert_allclose(wave[800:-800], chord(16000)[800:-800], atol=0.04)


def test_a_tag_that_is_not_utf_8_does_no_harm(tmp_path):
    audio.write_audio(path := tmp_path / "a.wav", chord(8000), 8000)
    tag = b"LIST" + struct.pack("<I", 18) + b"INFOINAM" + struct.pack("<I", 6) + "Größe\0".encode("cp1252")
    whole = path.read_bytes()
    path.write_bytes(
        whole[:4] + struct.pack("<I", len(whole) + len(tag) - 8) + whole[8:36] + tag + whole[36:]
    )
    assert len(audio.read_audio(path, 8000)) == 8000


def test_hidden_files_links_loops_and_twin_stems_give_each_recording_once(tmp_path):
    for name in ("ann/a.wav", "ann/a.flac", "bob/a.wav", ".trash/b.wav", "__MACOSX/._a.wav", "ann/.b.wav"):
        audio.write_audio(tmp_path / name, melody(0.2, 8000), 8000)
    (tmp_path / "ann/loop").symlink_to(tmp_path)
    (tmp_path / "twin").symlink_to(tmp_path / "bob")
    assert [x.source for x in listed(tmp_path)] == ["ann/a.flac", "ann/a.wav", "bob/a.wav"]


@pytest.mark.parametrize(
    ("name", "content", "transcript"),
    [
        ("A.TXT", "\ufeffGrüß\r\nGott\r\n\r\n".encode(), "Grüß Gott"),
        ("a.txt", "Grüß Gott".encode("cp1252"), None),
        ("a.txt", "Grüß Gott".encode("utf-16"), None),
    ],
)
def test_a_transcript_is_read_right_or_named(tmp_path, caplog, name, content, transcript):
    audio.write_audio(tmp_path / "a.wav", melody(0.2, 8000), 8000)
    (tmp_path / name).write_bytes(content)
    assert listed(tmp_path)[0].read().transcript == transcript
    assert (f"{name} is not UTF-8" in caplog.text) == (transcript is None)


@pytest.mark.parametrize(
    "text", ["Path;Text\rsub\\a.wav;Hi\r;\r", "My corpus\r\npath|text\r\nsub/a.wav|Hi\r\n"]
)
def test_a_manifest_may_have_backslashes_or_bars(tmp_path, text):
    (tmp_path / "m.csv").write_bytes(text.encode())
    assert [(x.path, x.transcript) for x in listed(tmp_path / "m.csv")] == [(tmp_path / "sub/a.wav", "Hi")]


def test_a_manifest_with_one_column_twice_is_refused(tmp_path):
    (tmp_path / "m.csv").write_text("path,Text,text\na.wav,one,two")
    with pytest.raises(UserError, match="two columns named text"):
        listed(tmp_path / "m.csv")


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_an_item_file_from_a_spreadsheet_reads_alike(tmp_path, separator):
    items = [Item("a", 0.5, 1.25, "b", "c", "d", "7"), Item("e", 2, 3, "f", "g", "h", "8")]
    header, *rows = as_text(items).replace(" ", separator).splitlines()
    lines = ["Items of 2027 v2" + separator * 6, header.upper(), rows[0], separator * 6, rows[1]]
    (tmp_path / "a.item").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert read_items(tmp_path / "a.item") == items


def test_pairs_whose_stem_has_two_files_are_refused(tmp_path):
    for name in ("a.wav", "a.flac", "b.wav"):
        audio.write_audio(tmp_path / "lexical/dev" / name, melody(0.2, 8000), 8000)
    (tmp_path / "lexical/dev/gold.csv").write_text("id,filename,voice,correct\n1,a,x,1\n1,b,x,0\n")
    with pytest.raises(UserError, match="the file a, and the audio has 2"):
        execute(
            ["eval", f"{STORED}/bundle", "--table=zerospeech", f"--audio={tmp_path}", f"--out={tmp_path}/out"]
        )


def test_a_gin_file_from_windows_reads_alike_or_is_named(tmp_path):
    def values(content):
        (tmp_path / "a.gin").write_bytes(content)
        return [(x.name, x.value) for x in Reader(parse(["train", f"--gin_file={tmp_path}/a.gin"])).given()]

    text = "# Größe\nMODEL_DIR = 'ä'\n\nTRAIN_STEPS = \\\n  3"
    for ending in ("\r\n", "\r"):
        assert values(text.replace("\n", ending).encode("utf-8-sig")) == [
            ("MODEL_DIR", "ä"),
            ("TRAIN_STEPS", 3),
        ]
    for encoding in ("utf-16", "cp1252"):
        with pytest.raises(UserError, match=r"a\.gin is not UTF-8"):
            values(text.encode(encoding))
