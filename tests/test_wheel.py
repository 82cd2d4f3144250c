import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
NEEDED = {"audiolm_jax", "gin", "data", "pyproject.toml", "setup.py", "README.md", "LICENSE"}


def test_the_installed_wheel_finds_its_gin_files_and_grammar(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(
        ROOT, source, ignore=lambda folder, names: set(names) - NEEDED if Path(folder) == ROOT else ()
    )
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", f"--target={target}"]
    subprocess.run([sys.executable, "-m", "pip", *install, str(source)], check=True)
    assert {path.name.split("-")[0] for path in target.iterdir()} == {"audiolm_jax", "bin"}

    script = "from audiolm_jax.paths import shipped; print(shipped('gin').parent)"
    env = os.environ | {"PYTHONPATH": str(target)}
    shipped = Path(
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env, text=True).strip()
    )
    assert shipped.is_relative_to(target)
    for folder in ("gin", "data"):
        installed, original = (
            {p.relative_to(top) for p in (top / folder).rglob("*.*")} for top in (shipped, ROOT)
        )
        assert installed == original
