"""Clean copies of the project to install from, and environments to install into."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(*command, cwd=None, check=True, **variables):
    inherited = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=inherited, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done


def copy_project(folder):
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


@contextlib.contextmanager
def environment(folder, *requirements, python=sys.executable):
    """The Python of a new environment, which is deleted after, since torch may take gigabytes."""
    run(python, "-m", "venv", folder)
    try:
        run(folder / "bin" / "python", "-m", "pip", "install", "--no-compile", *requirements)
        yield folder / "bin" / "python"
    finally:
        shutil.rmtree(folder)


def minimums():
    """For each package that pyproject.toml names, a requirement for the oldest that it allows."""
    found = re.findall(r'"([\w-]+)>=([\d.]+)', (ROOT / "pyproject.toml").read_text())
    return {name: f"{name}=={version}" for name, version in found}
