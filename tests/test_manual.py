"""The manual's commands parse, its links lead somewhere, and its quick examples run."""

import re
import shlex
import shutil

import pytest
from builders import ROOT, STORED, melody, slow

from audiolm_jax import audio
from audiolm_jax.cli import main
from audiolm_jax.cli.gin_statements import Reader

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(text):
    """Without their optional parts. A loop's is given for the coarse stage."""
    lines = re.findall(r"^ *audiolm (.*)", text.replace("\\\n", " "), re.MULTILINE)
    plain = (re.sub(r"\[.*?\]", "", line).replace("$stage", "coarse") for line in lines)
    return [shlex.split(line, comments=True) for line in plain if "..." not in line]


def test_every_command_parses_with_its_gin_files():
    found = [x for page in PAGES for block in blocks(page, "sh") for x in commands(block)]
    for arguments in found:
        if hasattr(flags := main.parse(arguments), "gin_file"):
            Reader(flags).given()
    assert len(found) > 40


@pytest.mark.parametrize("name", ["", *main._COMMANDS])
def test_each_help_has_an_example_that_parses(name, capsys):
    with pytest.raises(SystemExit):
        main.parse([*name.split(), "--help"])
    (example,) = commands(capsys.readouterr().out)
    assert main.parse(example).execute is main._COMMANDS[name or "run"].execute


def test_every_link_leads_to_a_page_and_a_heading():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            headings = re.findall("^#+ (.*)", (page.parent / (name or page.name)).read_text(), re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings)], (
                page
            )


@pytest.fixture
def placeholders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, stored in {"BUNDLE": "bundle", "runs/mine/bundle": "bundle", "RECORDS": "records"}.items():
        shutil.copytree(STORED / stored, name)
    for name in ("a.wav", "in.wav", "in.m4a"):
        audio.write_audio(name, melody(3, 16000), 16000)


def test_the_commands_that_generate_run(placeholders, tmp_path):
    for arguments in commands(blocks("docs/generation.md", "sh")[0].replace("a.wav", "new.wav")):
        main.execute(arguments)
    lengths = [audio.duration(tmp_path / f"{name}.wav") for name in ("new", "b", "c", "d_0", "d_1")]
    assert lengths == [10, 10, 3, 7, 7]


@pytest.mark.parametrize(
    ("page", "index", "check"),
    [
        ("README.md", 0, "len(audiolm_jax.read_audio('b.wav', 16000)) == 160_000"),
        ("docs/generation.md", 0, "[x.seconds for x in batch] == [10, 17]"),
        ("docs/formats.md", 0, "source[0]['tokens'].shape[1] == 3"),
        slow("docs/generation.md", 1, "(features.shape, codes.shape[1]) == ((150, 1024), 12)"),
        slow("docs/soundstorm.md", 0, "codes.shape == (2, 8, 50)"),
    ],
)
def test_the_snippets_run(placeholders, page, index, check):
    exec(blocks(page, "python")[index], names := {})
    assert eval(check, names)
