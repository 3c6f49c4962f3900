import errno
import os
import signal
import stat
import subprocess
import sys

import pytest

from dyko.core.errors import InputError
from dyko.core.files import atomic_write, create_cache_directory

pytestmark = pytest.mark.skipif(os.name != "posix", reason="POSIX permissions and signals")


def write_text(path, text):
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def run_python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o440])
def test_a_replaced_file_keeps_its_permissions(tmp_path, mode):
    path = tmp_path / "result"
    path.touch()
    path.chmod(mode)
    with atomic_write(path) as temporary_path:
        temporary_path.write_text("new")
        assert get_mode(temporary_path) == 0o600
    assert (path.read_text(), get_mode(path)) == ("new", mode)


def test_a_new_file_has_the_default_permissions(tmp_path):
    (tmp_path / "expected").touch()
    write_text(tmp_path / "result", "new")
    assert get_mode(tmp_path / "result") == get_mode(tmp_path / "expected")


@pytest.mark.parametrize("target_exists", [True, False])
def test_a_symbolic_link_is_written_through(tmp_path, target_exists):
    link, target = tmp_path / "link", tmp_path / "storage" / "target"
    if target_exists:
        write_text(target, "old")
    link.symlink_to("storage/target")
    write_text(link, "new")
    assert (link.is_symlink(), target.read_text()) == (True, "new")


def test_a_special_file_is_never_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="not a regular file"):
        write_text(tmp_path / "pipe", "new")
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize(("existing_mode", "expected_mode"), [(None, 0o700), (0o755, 0o700), (0o775, 0o770)])
def test_the_cache_is_private(tmp_path, monkeypatch, existing_mode, expected_mode):
    cache = tmp_path / "cache"
    monkeypatch.setenv("DYKO_CACHE", str(cache))
    if existing_mode:
        cache.mkdir()
        cache.chmod(existing_mode)
    write_text(cache / "features" / "a.h5", "new")
    assert get_mode(cache) == expected_mode


def test_files_are_private_in_a_public_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DYKO_CACHE", str(tmp_path))
    tmp_path.chmod(0o1777)
    write_text(create_cache_directory() / "a.h5", "new")
    assert (get_mode(tmp_path), get_mode(tmp_path / "a.h5")) == (0o1777, 0o600)


def test_a_failed_write_names_the_path_and_keeps_the_old_file(tmp_path):
    write_text(tmp_path / "result", "old")
    code = """
import resource, sys, pathlib
from dyko.core.files import atomic_write
resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
with atomic_write(pathlib.Path(sys.argv[1])) as path:
    path.write_bytes(bytes(100))
"""
    result = run_python(code, tmp_path / "result")
    assert result.stderr.endswith(f"{os.strerror(errno.EFBIG)}: '{tmp_path / 'result'}'\n")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_termination_removes_the_temporary_file(tmp_path):
    code = """
import signal, sys, pathlib
from dyko.core.files import atomic_write
from dyko.core.process import raise_on_termination
with raise_on_termination(), atomic_write(pathlib.Path(sys.argv[1])):
    signal.raise_signal(signal.SIGTERM)
"""
    assert run_python(code, tmp_path / "result").returncode == 128 + signal.SIGTERM
    assert not list(tmp_path.iterdir())


def test_a_terminal_that_is_not_utf8_gets_escapes(tmp_path):
    (tmp_path / "\u80ba.npy").write_text("not an array")
    result = run_python("from dyko.cli.main import main; main()", "check", tmp_path, PYTHONIOENCODING="ascii")
    assert (result.returncode, result.stderr) == (2, "")
    assert r"\u80ba.npy" in result.stdout
