"""Set up .venv with nothing but Python, then run the demo or the checks in it.

python3 scripts/run.py demo [options of `overfit-lightning demo`]
python3 scripts/run.py test [options of pytest]
"""

import compileall
import hashlib
import os
import re
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
TORCH = "torch==2.13.0"


def run(program: str, *arguments: str) -> None:
    path = os.pathsep.join([str(PROGRAMS), os.environ.get("PATH", "")])
    command = [str(PROGRAMS / program), *arguments]
    if status := subprocess.call(command, cwd=ROOT, env={**os.environ, "PATH": path}):
        sys.exit(status)


def install(extra: str) -> None:
    wanted = hashlib.sha256(TORCH.encode() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = ENVIRONMENT / f"installed-{extra}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing into {ENVIRONMENT}. The first time takes a few minutes.", flush=True)
    venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    pip = ("-m", "pip", "install", "--quiet", "--no-compile")
    run("python", *pip, TORCH, "--editable", f".[{extra}]")
    # pip would compile on one core, and thousands of files that are never imported.
    unused = re.compile(r"\b(tests?|transformers.models|rllib)\b")
    compileall.compile_dir(ENVIRONMENT, maxlevels=20, rx=unused, quiet=2, workers=0)
    stamp.write_text(wanted)


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"overfit_lightning needs Python 3.11 or later, not {sys.version.split()[0]}.")
    task, *arguments = sys.argv[1:] or [""]
    if task == "demo":
        install("demo")
        run("overfit-lightning", "demo", *arguments)
    elif task == "test":
        install("dev")
        run("ruff", "check")
        run("ruff", "format", "--check")
        run("lint-imports")
        # Side by side, since mypy would leave a core idle.
        with ThreadPoolExecutor() as pool:
            types = pool.submit(run, "mypy")
            run("pytest", "-q", "--numprocesses=2", "--dist=worksteal", *arguments)
            types.result()
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main()
