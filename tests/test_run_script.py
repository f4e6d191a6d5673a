"""`./run` installs what a command needs, and only once."""

import os
import shutil
import subprocess

import pytest
from support import ROOT

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it is a shell script")


@pytest.fixture
def clone(tmp_path):
    """Its .venv has stand-ins, which print their arguments."""
    for name in ("run", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (programs := tmp_path / ".venv" / "bin").mkdir(parents=True)
    for name in ("python", "pip", "fusewright", "pytest"):
        (programs / name).write_text(f'#!/bin/sh\necho {name} "$@"\ncat\n')
        (programs / name).chmod(0o755)
    return tmp_path


def installed(clone, command):
    """The extras that it installs, if any. Standard input and output must be the command's alone."""
    done = subprocess.run([clone / "run", *command.split()], input="piped", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{command}\npiped")
    return done.stderr.partition(f"pip install --editable {clone}")[2].strip()


@pytest.mark.parametrize(
    ("command", "extras"),
    [
        ("fusewright generate model serve --replicas", "[webgpu]"),
        ("fusewright info", "[webgpu]"),
        ("fusewright --help", "[webgpu]"),
        ("fusewright serve model", "[webgpu,serve]"),
        ("fusewright serve --replicas=2 model", "[webgpu,ray]"),
        ("fusewright bench --plot", "[dev]"),
        ("pytest -n auto", "[dev]"),
    ],
)
def test_a_command_gets_its_extras_once(clone, command, extras):
    assert [installed(clone, command) for _ in range(2)] == [extras, ""]


def test_the_dev_extra_serves_every_command_until_the_requirements_change(clone):
    installed(clone, "pytest -q")
    assert installed(clone, "fusewright serve model") == ""
    (clone / "pyproject.toml").write_text("")
    assert installed(clone, "fusewright serve model") == "[webgpu,serve]"
