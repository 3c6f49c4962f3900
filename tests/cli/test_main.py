import subprocess
import sys

import pytest

import dyko
import dyko.cli
from dyko.cli.main import build_cli, find_commands
from dyko.cli.options import parse_settings
from dyko.core.errors import InputError

PIPELINE_ORDER = ["demo", "check", "embed", "concepts", "describe", "train", "predict", "explain", "evaluate"]
PROBE_SOURCE = '''
from dyko.cli import options
from dyko.cli.messages import render_flags
from dyko.core.errors import InputError
from dyko.core.progress import logger

HELP_ORDER = 15
MESSAGE = "Set `max_tiles`, `settings`, `output` or `text=False` for `source`, not `mpp`."


def probe(
    source: options.Input,
    output: options.OutputFile = "unused",
    max_tiles: options.MaxTiles = None,
    settings: options.Settings = None,
    text: options.Text = True,
    failure: str = "",
) -> None:
    """Emit each kind of message."""
    logger.debug("Entered the probe.")
    logger.warning("%s", MESSAGE)
    print(render_flags(MESSAGE), text)
    if failure:
        raise InputError(MESSAGE) if failure == "input" else RuntimeError("first\\nsecond")
'''
RENDERED_MESSAGE = "Set --max-tiles, --set, --output or --no-text for INPUT, not `mpp`."


@pytest.fixture
def probe_args(tmp_path, monkeypatch):
    """Add the command `probe` as one new module of `dyko.cli`, and return its command line."""
    (tmp_path / "probe.py").write_text(PROBE_SOURCE)
    monkeypatch.setattr(dyko.cli, "__path__", [*dyko.cli.__path__, str(tmp_path)])
    yield ["probe", tmp_path]
    sys.modules.pop("dyko.cli.probe", None)
    vars(dyko.cli).pop("probe", None)


def test_help_lists_commands_in_pipeline_order(run_cli):
    lines = run_cli("--help").stdout.partition("Commands:\n")[2].splitlines()
    names = [line.split()[0] for line in lines]
    assert [name for name in names if name in PIPELINE_ORDER] == PIPELINE_ORDER
    assert not {"main", "options", "messages"} & set(names)


def test_help_imports_no_heavy_library():
    program = (
        "import sys\nfrom dyko.cli.main import main\ntry: main(['--help'])\nfinally: print(*sys.modules)"
    )
    stdout = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    modules = set(stdout.splitlines()[-1].split())
    assert "dyko.cli.evaluate" in modules
    assert not modules & {"torch", "pandas", "numpy", "sklearn", "h5py", "pyvips", "distributed"}


@pytest.mark.usefixtures("probe_args")
def test_new_module_becomes_a_command_at_its_help_order():
    assert list(find_commands())[:3] == ["demo", "probe", "check"]


def test_parameters_are_rendered_as_flags_in_errors_logs_and_output(run_cli, probe_args):
    result = run_cli(*probe_args, "--no-text", "--failure", "input")
    assert result.exit_code == 2
    assert result.stdout == f"{RENDERED_MESSAGE} False\n"
    assert result.stderr == f"Warning: {RENDERED_MESSAGE}\nError: {RENDERED_MESSAGE}\n"


def test_internal_error_is_one_line_that_mentions_verbose(run_cli, probe_args):
    result = run_cli(*probe_args, "--failure", "internal")
    assert result.exit_code == 70
    assert result.stderr.splitlines()[1:] == [
        "Internal error (RuntimeError: first second). Run again with --verbose for the traceback."
    ]


@pytest.mark.parametrize("index", [0, 1, 2])
def test_verbose_shows_debug_logs_and_the_traceback_at_any_position(run_cli, probe_args, index):
    result = run_cli(*probe_args[:index], "--verbose", *probe_args[index:], "--failure", "internal")
    assert result.exit_code == 70
    assert "Debug: Entered the probe." in result.stderr
    assert "Traceback" in result.stderr
    assert "probe.py" in result.stderr
    assert "Debug" not in run_cli(*probe_args).stderr


def test_invalid_input_has_no_traceback_even_with_verbose(run_cli, probe_args):
    result = run_cli(*probe_args, "--verbose", "--failure", "input")
    assert (result.exit_code, "Traceback" in result.stderr) == (2, False)


def test_every_command_documents_verbose(run_cli):
    for name in build_cli().commands:
        assert run_cli(name, "--help").stdout.count("--verbose") == 1


def test_cache_prints_the_directory_without_creating_it(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DYKO_CACHE", "relative")
    result = run_cli("cache")
    assert (result.exit_code, result.stdout) == (0, f"{tmp_path / 'relative'}\nCached files: 0 (0 bytes).\n")
    assert dyko.cache().path == tmp_path / "relative"
    assert not dyko.cache().path.exists()


def test_settings_are_parsed_from_assignments():
    assert parse_settings(None) == {}
    assert parse_settings(["learning-rate = 0.1", "name=a=b"]) == {"learning_rate": "0.1", "name": "a=b"}
    with pytest.raises(InputError, match="--set prototypes: expected NAME=VALUE"):
        parse_settings(["prototypes"])
