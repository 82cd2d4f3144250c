"""The manual's own stage, corpus and table, each from one file."""

import json
import re
import sys

import pytest
from builders import ROOT, STORED, write_corpus

from audiolm_jax.cli.main import execute
from audiolm_jax.data import corpus
from audiolm_jax.evaluation.tables import TABLES
from audiolm_jax.generation.parts import Parts
from audiolm_jax.models.stored import SPECS


@pytest.fixture(autouse=True)
def modules(tmp_path, monkeypatch):
    found = re.findall(
        r"```python\n# (\w+)\.py\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL
    )
    for name, source in found:
        (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(corpus, "LAYOUTS", list(corpus.LAYOUTS))
    yield
    for name, _ in found:
        sys.modules.pop(name, None)
    SPECS.pop("smoothed-stage", None), TABLES.pop("loudness", None)


def test_a_stage_trains_and_exports():
    flags = ["--import_module=my_stage", "--gin.StageConfig.kind=smoothed-stage", "--gin.MODEL_DIR=model"]
    execute(["train", f"--gin_file={STORED}/model/config.gin", f"--gin.RECORDS_DIR={STORED}/records", *flags])
    tokenizers = f"--semantic={STORED}/bundle/semantic_tokenizer", f"--codec={STORED}/bundle/codec"
    execute(["export", "model", flags[0], *tokenizers, "--out=bundle"])
    assert type(Parts(ROOT.cwd() / "bundle").stage("coarse")).__name__ == "SmoothedStage"


def test_a_corpus_gives_its_speakers_and_transcripts_to_a_table(tmp_path, capsys):
    write_corpus(tmp_path / "lj/wavs", [1, 1])
    (tmp_path / "lj/metadata.csv").write_text("clip0|No. 1|Number one\nclip1|Two|Two\n")
    flags = ["--import_module=my_corpus", "--import_module=my_table", "--audio=lj", "--out=out"]
    execute(["eval", str(STORED / "bundle"), "--table=loudness", *flags])
    assert "Original" in capsys.readouterr().out
    cell = json.loads((tmp_path / "out/loudness.json").read_text())["rows"]["original"]["cells"]["rms"]
    assert (cell["value"], cell["count"]) == (pytest.approx(25, abs=5), 2)
    assert [(x.speaker, x.transcript) for x in corpus.listed(tmp_path / "lj")] == [
        ("lj", "Number one"),
        ("lj", "Two"),
    ]
