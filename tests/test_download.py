import io
import tarfile
import zipfile

import numpy as np
import pytest
from libri_light import layout, serving, tar

from audiolm_jax import files
from audiolm_jax.cli.main import execute
from audiolm_jax.data import archives, http_stream
from audiolm_jax.data.corpus import scan
from audiolm_jax.errors import UserError
from audiolm_jax.pipeline import download

MEMBERS = layout([(str(n), np.random.default_rng(n).bytes(90_000 * n), []) for n in range(6)])


def zipped(members):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.mkdir("small")
        for name, content in members.items():
            archive.writestr(name, content)
    return packed.getvalue()


PACKERS = {
    "libri-light/small": tar,
    "librispeech/dev-clean": lambda members: tar(members, "w:gz"),
    "maestro": zipped,
}


@pytest.fixture(autouse=True)
def small_parts_and_one_retry(monkeypatch):
    monkeypatch.setattr(download, "_PART_BYTES", 100_000)
    monkeypatch.setattr(http_stream, "_CHUNK", 20_000)
    monkeypatch.setattr(http_stream, "_WAITS", (0,))


def get(server, out, name="libri-light/small"):
    execute(["download", name, *server.flags, f"--out={out}"])


def unpacked(out):
    return {name: (out / name).read_bytes() for name in files.listing(out)}


@pytest.mark.parametrize("name", PACKERS)
def test_a_download_that_breaks_off_goes_on_where_it_was(anywhere, name):
    with serving(PACKERS[name](MEMBERS), cuts=[300_000, 1_000_000, 0]) as server:
        with pytest.raises(OSError, match="same command goes on"):
            get(server, anywhere, name)
        with pytest.raises(UserError, match=r"download into .* is unfinished"):
            scan(anywhere / "small")
        kept = sum(files.listing(next((anywhere / ".downloading").iterdir())).values())
        assert (kept < 30_000) == (name == "libri-light/small")
        for _ in range(2):
            get(server, anywhere, name)
        assert server.starts[:3] == [0, 300_000, 1_000_000]
        assert len(server.starts) == 4
        assert server.starts[3] > 800_000
    assert unpacked(anywhere) == MEMBERS
    assert not (anywhere / ".downloading").exists()


@pytest.mark.parametrize("seed", range(12))
def test_wherever_it_breaks_off_and_whatever_is_deleted_a_rerun_gives_the_files(tmp_path, seed):
    rng, name = np.random.default_rng(seed), list(PACKERS)[seed % 3]
    content = PACKERS[name](MEMBERS)
    with serving(content, cuts=[rng.integers(len(content)), 0, 0], ranges=seed % 4) as server:
        with pytest.raises(OSError, match="Cannot download"):
            get(server, tmp_path, name)
        (tmp_path / rng.choice(list(MEMBERS))).unlink(missing_ok=True)
        get(server, tmp_path, name)
    assert unpacked(tmp_path) == MEMBERS


@pytest.mark.parametrize("name", PACKERS)
def test_a_damaged_download_is_refused_as_a_corpus_and_replaced_by_the_next(tmp_path, name):
    with serving(good := PACKERS[name](MEMBERS)) as server:
        server.content = good[:500_000] + bytes([good[500_000] ^ 1]) + good[500_001:]
        with pytest.raises(UserError, match="not to be trusted"):
            get(server, tmp_path, name)
        with pytest.raises(UserError, match="unfinished"):
            scan(tmp_path)
        server.content = good
        get(server, tmp_path, name)
    assert unpacked(tmp_path) == MEMBERS


def test_a_download_that_never_began_leaves_nothing(tmp_path):
    with serving(tar(MEMBERS), cuts=[0, 0]) as server, pytest.raises(OSError, match="Cannot download"):
        get(server, tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_folder_that_no_download_made_is_left_alone(tmp_path):
    (tmp_path / "small").mkdir()
    with serving(tar(MEMBERS)) as server, pytest.raises(UserError, match="small, which it did not make"):
        get(server, tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["small"]


@pytest.mark.parametrize(("cuts", "checksum"), [([0, 0], []), ([], [f"--checksum=md5:{'0' * 32}"])])
def test_no_message_shows_a_password_or_a_signed_query(tmp_path, caplog, cuts, checksum):
    with serving(tar(MEMBERS), cuts) as server, pytest.raises((OSError, UserError)) as raised:
        server.flags += [f"--url=http://me:hush@127.0.0.1:{server.server_port}/a?key=hush", *checksum]
        get(server, tmp_path)
    assert "127.0.0.1" in str(raised.value)
    assert "hush" not in str(raised.value) + caplog.text


def link(kind):
    entry = tarfile.TarInfo("link")
    entry.type, entry.linkname = kind, ".."
    return {"link": entry, "link/outside": b"x"}


@pytest.mark.parametrize(
    ("name", "members"),
    [
        *(
            (name, {path: b"x"})
            for name in PACKERS
            for path in ("../outside", "a/../../outside", "{tmp}/outside")
        ),
        *(("libri-light/small", link(kind)) for kind in (tarfile.SYMTYPE, tarfile.LNKTYPE)),
    ],
)
def test_nothing_lands_outside_the_folder(tmp_path, name, members):
    packed = PACKERS[name]({path.format(tmp=tmp_path): x for path, x in members.items()})
    with serving(packed) as server, pytest.raises(UserError, match="The archive holds"):
        get(server, tmp_path / "out", name)
    assert files.listing(tmp_path) == {}


def test_names():
    assert [a.url[-10:] for a in archives.chosen(["libri-light/unlab-6k", "libri-light/small"])] == [
        "/small.tar",
        "medium.tar",
    ]
    with pytest.raises(UserError, match="Did you mean libri-light/small"):
        archives.chosen(["librilight/small"])
