"""The real demo, run once for all the tests that inspect it."""

import os
import subprocess
import sys

import pytest
from filelock import FileLock


@pytest.fixture(scope="session")
def demo_directory(tmp_path_factory):
    """The directory that `dyko demo` wrote. Copy it before changing anything.

    Its parent holds the run's `cache/`, and `output.txt` with its stderr and stdout.
    """
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "demo"
    root.mkdir(exist_ok=True)
    with FileLock(root / "lock"):
        if not (root / "output.txt").exists():
            process = subprocess.run(
                [sys.executable, "-c", "from dyko.cli.main import main; main()", "demo"],
                cwd=root,
                env=os.environ | {"DYKO_CACHE": str(root / "cache")},
                capture_output=True,
                text=True,
            )
            assert process.returncode == 0, process.stderr
            (root / "output.txt").write_text(process.stderr + process.stdout)
    return root / "dyko-demo"
