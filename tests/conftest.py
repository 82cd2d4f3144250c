import contextlib
import gc
import os
import tempfile
from pathlib import Path

import emulator

gc.set_threshold(100_000)  # tracing makes many small objects, and each collection walks all of TensorFlow's
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS", "cpu")
# Compiling is most of these tests' time, and LLVM's optimisations are a third of that.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 " + os.environ.get("XLA_FLAGS", "")
# One cache for this run, its workers and the processes that they start, and none from earlier runs.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
# Before any library is imported, so that none can look for the real Cloud Storage.
_servers = contextlib.ExitStack()
os.environ |= emulator.environment(_servers.enter_context(emulator.running()))
os.environ["AUDIOLM_CACHE"] = _servers.enter_context(tempfile.TemporaryDirectory())

import pytest  # noqa: E402
import tensorflow_datasets as tfds  # noqa: E402
from builders import small_encoder, small_mimi, write_corpus  # noqa: E402

from audiolm_jax.cli.main import execute  # noqa: E402
from audiolm_jax.paths import location  # noqa: E402
from benchmarks import made_up_records  # noqa: E402

tfds.core.utils.gcs_utils._is_gcs_disabled = True


def pytest_collection_modifyitems(items):
    """The longest files go first, so that neither worker is left alone with one at the end."""
    items.sort(
        key=lambda item: (
            item.path.stem not in ("test_run", "test_evaluation", "test_hosts", "test_pretrained")
        )
    )


def pytest_unconfigure():
    _servers.close()


@pytest.fixture
def bucket(tmp_path):
    return location(f"gs://{emulator.BUCKET}/{tmp_path.name}")


@pytest.fixture(params=["disk", "bucket"])
def anywhere(request, tmp_path, bucket):
    return tmp_path / "there" if request.param == "disk" else bucket


@pytest.fixture(scope="session")
def paper_records(tmp_path_factory):
    return made_up_records.write(tmp_path_factory.mktemp("paper"), seconds=[40, 12, 3], shards=2)


@pytest.fixture(scope="session")
def shared_data():
    path = Path(__file__).parents[2] / "shared" / "data"
    if not path.is_dir():
        pytest.skip("there is no ../shared/data")
    return path


@pytest.fixture(scope="session")
def codec_dir(tmp_path_factory):
    return small_mimi(tmp_path_factory.mktemp("codec"), seed=0)


@pytest.fixture(scope="session")
def encoder_dir(tmp_path_factory):
    return small_encoder(tmp_path_factory.mktemp("encoder"), seed=0)


@pytest.fixture(scope="session")
def corpus_dir(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"), seconds=[3.1, 4.5, 2.0, 5.3, 3.7])


@pytest.fixture(scope="session")
def semantic_dir(tmp_path_factory, corpus_dir, encoder_dir):
    out = tmp_path_factory.mktemp("semantic")
    flags = [
        f"--audio={corpus_dir}",
        f"--encoder={encoder_dir}",
        "--layer=2",
        "--clusters=16",
        "--dtype=float32",
    ]
    execute(["fit-semantic", *flags, f"--out={out}"])
    return out


@pytest.fixture(scope="session")
def records_dir(tmp_path_factory, corpus_dir, semantic_dir, codec_dir):
    out = tmp_path_factory.mktemp("records")
    flags = [f"--audio={corpus_dir}", f"--semantic={semantic_dir}", f"--codec={codec_dir}", "--levels=6"]
    execute(["tokenize", *flags, "--least-fidelity=0", f"--out={out}"])
    return out
