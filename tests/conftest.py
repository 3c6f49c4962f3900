import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from dyko.cli.main import main

settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=30)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DYKO_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def data_directory():
    """The directory of real cohorts and slides."""
    if not os.environ.get("DYKO_DATA"):
        pytest.skip("DYKO_DATA is not set")
    return Path(os.environ["DYKO_DATA"])


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str


@pytest.fixture
def run_cli(capsys):
    """A function that runs the command in this process, which avoids importing PyTorch again."""

    def run_cli(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(arg) for arg in args])
        return CommandResult(exit_info.value.code or 0, *capsys.readouterr())

    return run_cli
