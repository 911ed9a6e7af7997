"""A project outside the checkout runs the README's example, with its dependencies as they stand."""

import os
import re
import tarfile

import pytest
from conftest import ROOT, output, status

README = (ROOT / "README.md").read_text()
# Sharing one build folder lets the second project reuse the first one's dependencies.
TARGET = ROOT / "target/interop/new-project"


def first_block(language):
    return re.search(rf"```{language}\b.*?\n(.*?)```", README, re.S)[1]


def packaged(folder):
    output("cargo", "package", "--locked", "--allow-dirty", "--no-verify", "--target-dir", folder, cwd=ROOT)
    with tarfile.open(next(folder.glob("package/*.crate"))) as crate:
        crate.extractall(folder / "unpacked")
    next((folder / "unpacked").iterdir()).rename(folder / "tower-sliding-window")


def cloned(folder):
    output("git", "clone", "--quiet", ROOT, folder / "tower-sliding-window")


@pytest.mark.parametrize("source", [packaged, cloned])
def test_the_readmes_example_runs(source, start, tmp_path):
    project = tmp_path / "trial"
    (project / "src").mkdir(parents=True)
    (project / "src/main.rs").write_text(first_block("rust"))
    source(tmp_path)
    dependencies = first_block("toml")
    (project / "Cargo.toml").write_text(f'[package]\nname = "trial"\nedition = "2024"\n{dependencies}')
    output("cargo", "build", cwd=project, env=os.environ | {"CARGO_TARGET_DIR": str(TARGET)})

    start(3000, TARGET / "debug/trial")
    assert [status("http://127.0.0.1:3000/") for _ in range(101)] == [200] * 100 + [429]
