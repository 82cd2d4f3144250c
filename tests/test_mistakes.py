"""Ordinary mistakes, as a whole command: one line that names the culprit and says what to do."""

import re
import shutil

import pytest
from builders import STORED, in_new_process, melody, slow

from audiolm_jax import audio

TRAIN = "train --gin_file=models/coarse.gin --gin_file=sizes/tiny.gin --gin_file=runs/pretrain.gin"
TRAIN += " --gin.TRAIN_STEPS=1 --gin.MODEL_DIR=model"


@pytest.mark.parametrize(
    ("command", "sentence"),
    [
        ("generat bundle", "'generat', maybe you meant 'generate'"),
        ("generate bundle --output b.wav", "no flag --output. Did you mean --out"),
        ("generate bundle", "required: --out. See audiolm generate --help"),
        ("generate bundle --seconds 7s --out b.wav", "--seconds: invalid float value: '7s'. See"),
        ("run --out gs://bucket/run", "--out: 'gs://bucket/run' is not a local path. Copy"),
        ("run --out out --gin.TRAIN_STEPS 5", "Write --gin.TRAIN_STEPS=VALUE"),
        slow("run --out out --audio speach", "speach does not exist. Check --audio"),
        slow("run --out out --audio a.wav", "a.wav is a file. Give its folder"),
        slow("run --out out --audio bundle", "no audio files in bundle .* Check --audio"),
        slow("run --out out --recipe smal", "no recipe smal. Choose one of"),
        slow("run --out bundle", "bundle already exists .* choose another"),
        slow("run --out out --gin.TRAINSTEPS=5", "TRAINSTEPS is set .* Did you mean TRAIN_STEPS"),
        slow("generate . --out b.wav", r"it has no bundle.json. Check the path"),
        slow(
            "generate bundle --prompt b.wav --out c.wav", "Cannot read b.wav as audio: no such file.* Check"
        ),
        slow("generate bundle --out a.wav", "overwrite a.wav.* Choose another --out"),
        slow("generate bundle --out b", "write audio to b: the name must end in"),
        slow("generate bundle --out a.wav/b.wav", "Cannot use .*a.wav.* Check that path"),
        slow(
            "generate bundle --seconds -1 --out b.wav", "Bad seconds .*should be greater than 0, but got -1"
        ),
        slow("eval bundle --table wer", "no table wer. Choose one of"),
        slow("export bundle --out new", "bundle holds no checkpoint. Give the MODEL_DIR"),
        slow(
            "tokenize --audio . --codec mimi --out records", "mimi is neither a folder nor a hub name such as"
        ),
        slow(TRAIN, "No value is set for RECORDS_DIR. Add"),
        slow(f"{TRAIN} --gin.RECORDS_DIR=bundle", "Cannot open bundle as records.* Check the path"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, command, sentence):
    shutil.copytree(STORED / "bundle", tmp_path / "bundle")
    audio.write_audio(tmp_path / "a.wav", melody(1, 8000), 8000)
    result = in_new_process(*command.split(), cwd=tmp_path)
    assert (result.returncode > 0, result.stdout) == (True, "")
    assert re.fullmatch(f"audiolm: .*{sentence}.*\n", result.stderr), result.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"a.wav", "bundle"}
