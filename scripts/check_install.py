"""Install the package as a user would, and run the demo from each install.

    python scripts/check_install.py

It builds a wheel of the last commit. That wheel and the repository's git URL each go, with no
extras, into a new environment outside the checkout. It takes several minutes.
"""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from run import ROOT, TORCH

INSPECT = """
import pathlib, sys, overfit_lightning as ol
home = pathlib.Path(ol.__file__).resolve().parent
assert home.is_relative_to(pathlib.Path(sys.prefix).resolve()), f"imported from {home}"
assert (home / "py.typed").exists(), "py.typed is missing"
for name in ol.__all__:
    getattr(ol, name)
"""


def output_of(folder, *command):
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def check(folder, name, requirement):
    venv.create(folder / name, with_pip=True, symlinks=os.name != "nt")
    programs = folder / name / ("Scripts" if os.name == "nt" else "bin")
    python = programs / "python"
    output_of(folder, python, "-m", "pip", "install", "--no-compile", TORCH, requirement)
    output_of(folder, python, "-m", "pip", "check")
    output_of(folder, python, "-c", INSPECT)
    printed = output_of(folder, programs / "overfit-lightning", "demo", "--epochs", "10")
    if "Test accuracy" not in printed:
        sys.exit(f"The demo printed no results:\n{printed}")
    print(f"{name}: installs, ships its types, and runs the demo", flush=True)


def main():
    url = f"git+{ROOT.as_uri()}"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        output_of(folder, sys.executable, "-m", "pip", "wheel", "--no-deps", url)
        [wheel] = folder.glob("*.whl")
        check(folder, "wheel", wheel)
        check(folder, "git", url)


if __name__ == "__main__":
    main()
