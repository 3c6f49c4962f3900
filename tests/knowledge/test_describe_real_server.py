"""`describe` against a real language model, which `transformers serve` runs on loopback.

The tests run only if DYKO_TEST_LLM is set. They need the package `accelerate`, and download 270 MB.
"""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from dyko.knowledge.tasks import load_task

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKEN_COUNT = 120  # this model repeats itself up to the limit
STARTUP_TIMEOUT_SECONDS = 600

pytestmark = [
    pytest.mark.skipif(not os.environ.get("DYKO_TEST_LLM"), reason="DYKO_TEST_LLM is not set"),
    pytest.mark.xdist_group("language-model"),
]


def wait_until_listening(process, port):
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.5)
    pytest.fail(f"The server did not start. Its exit status is {process.poll()}.")


@pytest.fixture(scope="module")
def endpoint():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [
        *(Path(sys.executable).with_name("transformers"), "serve", MODEL),
        *("--host", "127.0.0.1", "--port", port, "--device", "cpu", "--dtype", "float32"),
        *("--default-seed", 0),
    ]
    with subprocess.Popen([str(argument) for argument in command]) as process:
        try:
            wait_until_listening(process, port)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()  # lets the server stop its model process


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch):
    monkeypatch.delenv("DYKO_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_small_model_gives_a_valid_task(run_cli, endpoint, tmp_path):
    classes, path = ["adenocarcinoma", "squamous cell carcinoma"], tmp_path / "lung.toml"
    arguments = ["--organ", "lung", "-o", path, "--endpoint", endpoint, "--model", MODEL]
    result = run_cli("describe", *classes, *arguments, "--verbose", "--max-tokens", MAX_TOKEN_COUNT)
    assert result.exit_code == 0, result.stderr
    task = load_task(path)
    assert list(task.classes) == classes
    assert task.keywords
    for name, entry in task.classes.items():
        assert name in entry.description.lower()
        assert len(entry.description.split()) <= 30


def test_unknown_model_is_reported(run_cli, endpoint, tmp_path):
    path = tmp_path / "task.toml"
    result = run_cli("describe", "a", "b", "-o", path, "--endpoint", endpoint, "--model", "unknown")
    assert (result.exit_code, path.exists()) == (2, False)
    assert "Check that --model" in result.stderr
