import tracemalloc
import wave as wave_module
from fractions import Fraction

import numpy as np
import pytest
from builders import melody

import audiolm_jax
from audiolm_jax import audio
from audiolm_jax.data import segments
from audiolm_jax.errors import UserError

GRID = Fraction(25, 2)


def write_wav(path, blocks, rate, channels=1):
    """Through the standard library, so that reading is checked against another writer."""
    with wave_module.open(str(path), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        for block in blocks:
            file.writeframes((block * 32767).round().astype("<i2").tobytes())
    return path


def tone(seconds, rate):
    return np.sin(2 * np.pi * 440 * np.arange(round(seconds * rate)) / rate).astype(np.float32)


def test_stereo_at_another_rate_keeps_its_length_pitch_and_level(tmp_path):
    stereo = tone(2, 44100)[:, None] * [0.6, 0.2]
    wave = audiolm_jax.read_audio(
        write_wav(tmp_path / "a.wav", [stereo], 44100, channels=2), sample_rate=16000
    )
    assert (wave.shape, wave.dtype) == ((32000,), np.float32)
    np.testing.assert_allclose(wave[100:-100], 0.4 * tone(2, 16000)[100:-100], atol=1e-3)


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".mp3", ".m4a", ".ogg", ".opus", ".WAV"])
def test_what_is_written_reads_back_in_step(tmp_path, suffix):
    original = melody(3, 24000)
    audio.write_audio(tmp_path / f"a{suffix}", original, 24000)
    wave = audio.read_audio(tmp_path / f"a{suffix}", 24000)
    assert 0 <= len(wave) - len(original) <= (1024 if suffix == ".m4a" else 0)  # AAC fills its last frame
    assert np.corrcoef(wave[: len(original)], original)[0, 1] > 0.95


def test_a_name_is_only_a_name(tmp_path):
    path = tmp_path / "concat:ü a%d|b.wav"
    audio.write_audio(path, np.array([2.0, -2.0, 0.5]), 8000)
    np.testing.assert_allclose(audio.read_audio(path, 8000), [1, -1, 0.5], atol=1e-4)


def test_real_files_of_many_formats_are_read_whole(shared_data):
    paths = [p for p in (shared_data / "formats").rglob("*.*") if p.suffix not in (".txt", ".md")]
    assert len(paths) > 10
    for path in paths:
        wave = audio.read_audio(path, 16000)
        assert len(wave) / 16000 == pytest.approx(audio.duration(path), abs=0.1), path
        assert len(wave) < 100 or 0 < np.abs(wave).max() < 1.5, path


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "no such file"), (b"", "empty"), (b"hello\n" * 99, "invalid")]
)
def test_a_file_that_is_no_audio_is_named_with_its_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(UserError, match=rf"a\.wav as audio: .*{cause}"):
        audio.read_audio(tmp_path / "a.wav", 16000)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    audio.write_audio(tmp_path / "a.wav", tone(1, 8000), 8000)
    with pytest.raises(UserError, match="not finite"):
        audio.write_audio(tmp_path / "a.wav", np.array([np.nan]), 8000)
    assert [path.name for path in tmp_path.iterdir()] == ["a.wav"]
    assert audio.duration(tmp_path / "a.wav") == 1


@pytest.fixture(scope="module")
def hour(tmp_path_factory):
    """At a rate that does not fit the grid, and silent but for a click at 3590.5 s."""
    rate = 11025
    blocks = (np.where((np.arange(2 * rate) == rate // 2) & (at == 3590), 0.9, 0) for at in range(0, 3600, 2))
    return write_wav(tmp_path_factory.mktemp("hour") / "hour.wav", blocks, rate)


def test_a_click_an_hour_in_lands_at_its_time_in_both_streams(hour):
    found, steps = [], 0
    for piece in segments.cut(audio.stream_audio(hour), GRID):
        assert (piece.offset, piece.steps <= segments.LONGEST_SECONDS * GRID) == (steps, True)
        steps += piece.steps
        if piece.clip.wave.any():
            found += [float(piece.offset / GRID) + piece.at(rate).argmax() / rate for rate in (16000, 24000)]
    assert steps == 3600 * GRID
    assert found == pytest.approx([3590.5, 3590.5], abs=2e-4)


def test_an_hour_takes_the_memory_of_a_few_segments(hour):
    tracemalloc.start()
    assert sum(1 for _ in segments.cut(audio.stream_audio(hour), GRID)) >= 30
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * segments.LONGEST_SECONDS * 11025 * 4


def test_long_files_are_cut_where_they_are_quiet(tmp_path):
    wave = tone(15, 8000) / 2
    wave[round(8.6 * 8000) : 9 * 8000] = 0
    first, _ = segments.cut(
        audio.stream_audio(write_wav(tmp_path / "a.wav", [wave], 8000)), GRID, longest_seconds=10
    )
    assert 8.6 < first.steps / GRID < 9
