"""Limits, damage, and what must not be touched or leak."""

import json
import os
import shutil
import socket
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from builders import STORED, melody, slow

import audiolm_jax
from audiolm_jax import atomic, audio, files
from audiolm_jax.cli.main import execute
from audiolm_jax.errors import UserError
from audiolm_jax.storage import bundles, checkpoints
from audiolm_jax.training import logs


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(STORED / "bundle", tmp_path / "bundle")


def change(bundle, name, keys, value):
    """As its maker might, so that the manifest's sizes are right."""
    stages, inner = bundles.read_manifest(bundle).stages, (content := json.loads((bundle / name).read_text()))
    *path, last = keys.split(".")
    for key in path:
        inner = inner[key]
    inner[last] = value
    (bundle / name).write_text(json.dumps(content))
    if name != bundles.MANIFEST:
        bundles.write_manifest(bundle, stages)


HUGE = [
    ("bundle.json", "stages.coarse.model.network.layers", 10**9),
    ("bundle.json", "stages.coarse.model.network.width", 10**9),
    ("bundle.json", "stages.coarse.model.network.width", 16_384),
    ("bundle.json", "stages.coarse.model.tokens.frames", 10**9),
    ("bundle.json", "stages.coarse.model.tokens.acoustic.size", 10**9),
    ("bundle.json", "stages.fine.model.tokens.acoustic.levels", 10**9),
    ("bundle.json", "stages.coarse.model.tokens.semantic.frame_rate", "1e999999999"),
    ("bundle.json", "stages.semantic.model.mean_duration", 0),
    ("bundle.json", "stages.soundstorm.model.kernel", 10**9),
    ("bundle.json", "stages.soundstorm.model.passes", [10**9]),
    ("codec/config.json", "sample_rate", 10**9),
    ("codec/config.json", "levels", 10**9),
    ("codec/config.json", "channels", 10**5),
    ("semantic_tokenizer/semantic.json", "pool", 10**9),
    ("semantic_tokenizer/encoder/config.json", "network.layers", 10**9),
]
REFUSALS = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (90, 90))
import sys, numpy as np, audiolm_jax
from audiolm_jax import Clip, load, read_audio
good, slow, wide, *huge = sys.argv[1:]
second = Clip(np.ones(16000, "f"), 16000)
for attempt in [
    *(lambda x=x: load(x).generate(second, acoustic="autoregressive") for x in huge),
    lambda: load(good).generate(seconds=1e9),
    lambda: load(good).generate(seed=range(10**12)),
    lambda: load(good).generate(seconds=3600, seed=range(4096)),
    lambda: load(good).generate(Clip(second.wave, 1)),
    lambda: read_audio(slow, 16000),
    lambda: read_audio(wide, 16000),
    lambda: read_audio(wide, 10**9),
]:
    try:
        attempt()
    except audiolm_jax.UserError as error:
        print(error)
"""


def test_what_is_past_a_limit_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    for name, channels, rate in (("slow.wav", 1, 1), ("wide.wav", 100, 8000)):
        with wave.open(str(tmp_path / name), "wb") as file:
            file.setparams((channels, 2, rate, 0, "NONE", ""))
            file.writeframes(bytes(2_000_000))
    huge = [shutil.copytree(STORED / "bundle", tmp_path / str(at)) for at in range(len(HUGE))]
    for folder, edit in zip(huge, HUGE, strict=True):
        change(folder, *edit)

    command = [
        sys.executable,
        "-c",
        REFUSALS,
        STORED / "bundle",
        tmp_path / "slow.wav",
        tmp_path / "wide.wav",
    ]
    result = subprocess.run([*command, *huge], capture_output=True, text=True, check=False)
    assert (result.returncode, len(result.stdout.splitlines())) == (0, len(HUGE) + 7), (
        result.stderr + result.stdout
    )


def test_opening_a_bundle_names_any_file_that_is_cut_short_or_missing(bundle):
    for name in bundles.read_manifest(bundle).files:
        whole = (bundle / name).read_bytes()
        for damage in (lambda path, whole=whole: path.write_bytes(whole[:-1]), os.remove):
            damage(bundle / name)
            with pytest.raises(UserError, match=f"'{name}' (has|is missing)"):
                audiolm_jax.load(bundle)
        (bundle / name).write_bytes(whole)
    assert len(bundles.read_manifest(bundle).files) == 10


@pytest.mark.parametrize("name", ["bundle.json", "coarse.safetensors", "codec"])
def test_a_bundle_cannot_have_anything_outside_it_read(bundle, tmp_path, name):
    (bundle / name).rename(tmp_path / name)
    (bundle / name).symlink_to(tmp_path / name)
    with pytest.raises(UserError, match=f"{name} leads out of the bundle"):
        audiolm_jax.load(bundle)


def test_a_link_to_a_whole_bundle_is_fine(tmp_path):
    (tmp_path / "link").symlink_to(STORED / "bundle")
    assert bundles.read_manifest(tmp_path / "link") == bundles.read_manifest(STORED / "bundle")


def test_a_playlist_opens_no_other_file_and_no_address(tmp_path):
    audio.write_audio(tmp_path / "secret.wav", melody(1, 8000), 8000)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for target in (
            "secret.wav",
            tmp_path / "secret.wav",
            f"http://127.0.0.1:{server.getsockname()[1]}/a.wav",
        ):
            for suffix, text in {
                ".m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n",
                ".ffconcat": f"ffconcat version 1.0\nfile '{target}'\n",
            }.items():
                for path in (tmp_path / f"list{suffix}", tmp_path / "list.wav"):
                    path.write_text(text)
                    with pytest.raises(audio.UnreadableAudio):
                        audio.read_clip(path)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".mp3", ".m4a", ".ogg", ".opus"])
@pytest.mark.parametrize("generated", [True, False])
def test_generated_audio_says_so_in_its_metadata(tmp_path, suffix, generated):
    audio.Clip(melody(0.2, 16000), 16000, generated=generated).save(path := tmp_path / f"a{suffix}")
    assert (b"Generated by audiolm-jax" in path.read_bytes(), audio.read_clip(path).generated) == (
        generated,
    ) * 2


def test_generate_replaces_its_own_output_and_no_recording(tmp_path):
    flags = ["generate", str(STORED / "bundle"), "--seconds=0.2", f"--out={tmp_path / 'a.wav'}"]
    for _ in range(2):
        execute(flags)
    audio.write_audio(tmp_path / "a.wav", melody(1, 8000), 8000)
    with pytest.raises(UserError, match=r"overwrite .*a\.wav"):
        execute(flags)
    assert audio.duration(tmp_path / "a.wav") == 1


def test_a_report_and_a_run_of_training_replace_no_file_of_the_user_s(tmp_path):
    train = ["train", f"--gin_file={STORED}/model/config.gin", f"--gin.MODEL_DIR={tmp_path}"]
    for name, flags in (
        ("metrics.jsonl", train),
        ("a.html", ["report", f"{STORED}/model", f"--out={tmp_path}/a.html"]),
    ):
        (tmp_path / name).write_text("mine")
        with pytest.raises(UserError, match=f"overwrite .*{name}"):
            execute(flags)
        assert (tmp_path / name).read_text() == "mine"


def test_a_folder_with_only_hidden_files_is_filled_and_keeps_them(tmp_path):
    (tmp_path / ".DS_Store").write_text("mine")
    with atomic.new_folder(tmp_path) as draft:
        atomic.write_text(draft / "sub/a.txt", "new")
    found = {path.name: path.read_text() for path in tmp_path.rglob("*") if path.is_file()}
    assert found == {".DS_Store": "mine", "a.txt": "new"}


def test_an_unfinished_folder_s_marker_can_have_nothing_else_deleted(tmp_path):
    out, mine = tmp_path / "out", tmp_path / "mine/a.txt"
    atomic.write_text(mine, "mine")
    atomic.write_text(out / ".audiolm.partial", json.dumps(["../mine/a.txt", str(mine), "link/a.txt", "old"]))
    (out / "old").write_text("left over")
    for intruder, put in ((out / "link", lambda x: x.symlink_to(mine.parent)), (out / "b.txt", Path.touch)):
        put(intruder)
        with pytest.raises(UserError, match="not an empty folder"), atomic.new_folder(out):
            pass
        intruder.unlink()
    with atomic.new_folder(out) as draft:
        (draft / "new").touch()
    assert mine.exists()
    assert [path.name for path in out.iterdir()] == ["new"]


def test_hidden_files_and_a_link_count_as_someone_else_s_part_of_a_bundle(bundle, tmp_path):
    for name in (".DS_Store", "codec/._config.json", ".detector.json.partial"):
        (bundle / name).touch()
    assert not bundles.foreign_files(bundle)
    atomic.write_text(bundle / ".git/HEAD", "mine")
    assert bundles.foreign_files(bundle) == [bundle / ".git"]
    (tmp_path / "link").symlink_to(STORED / "bundle")
    assert bundles.foreign_files(tmp_path / "link") == [tmp_path / "link"]


LATE_READS = "ignore::pytest.PytestUnraisableExceptionWarning"  # they outlive the one that failed


def spoil(path, how):
    content = path.read_bytes()
    middle = len(content) // 2
    flipped = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
    path.unlink() if how == "lost" else path.write_bytes(flipped if how == "flipped" else content[:middle])


@pytest.mark.filterwarnings(LATE_READS)
@pytest.mark.parametrize("how", ["lost", "cut", "flipped"])
def test_no_damage_to_a_checkpoint_s_file_changes_its_arrays_in_silence(tmp_path, how):
    whole, causes = checkpoints.find(STORED / "model"), []
    for at, path in enumerate(
        sorted(x for x in (whole.path / "weights").rglob("*") if x.is_file() and x.stat().st_size)
    ):
        copy = checkpoints.find(shutil.copytree(whole.path, tmp_path / str(at) / whole.path.name))
        spoil(copy.path / path.relative_to(whole.path), how)
        try:
            np.testing.assert_equal(copy.read("weights"), whole.read("weights"))
        except checkpoints.Damaged as error:
            causes.append(error.cause)
    assert causes


@pytest.mark.filterwarnings(LATE_READS)
@pytest.mark.parametrize(
    ("anywhere", "part"),
    [("disk", "optimizer"), slow("bucket", "optimizer"), slow("disk", "description")],
    indirect=["anywhere"],
)
def test_training_falls_back_to_the_last_whole_checkpoint_and_says_so(anywhere, caplog, part):
    for name in files.listing(STORED / "model"):
        atomic.write_bytes(anywhere / name, (STORED / "model" / name).read_bytes())
    flags = ["train", f"--gin_file={STORED}/model/config.gin", f"--gin.MODEL_DIR={anywhere}"]
    flags += [f"--gin.RECORDS_DIR={STORED}/records", "--gin.TRAIN_STEPS=6"]
    execute(flags)
    undisturbed, sizes = (
        checkpoints.find(anywhere).read("weights"),
        files.listing(anywhere / "checkpoint_6" / part),
    )
    atomic.write_bytes(anywhere / "checkpoint_6" / part / max(sizes, key=sizes.get), b"{")
    execute(flags)
    assert "checkpoint_6 is damaged" in caplog.text
    assert (anywhere / "damaged_checkpoint_6/weights").exists()
    np.testing.assert_equal(checkpoints.find(anywhere).read("weights"), undisturbed)
    assert [row["step"] for row in logs.read_metrics(anywhere)] == [4, 6]
