"""Only `cli/` knows flags. Lower layers name the Python parameter in backticks."""

import ast
import re
from pathlib import Path

import dyko
from dyko.cli.main import build_cli

PACKAGE_DIRECTORY = Path(dyko.__file__).parent
FLAGS = {
    flag
    for command in build_cli().commands.values()
    for parameter in command.params
    for flag in (*parameter.opts, *parameter.secondary_opts)
}


def find_flags(source):
    """Return the line and text of each dyko flag, or start of a computed flag, in the strings of `source`."""
    nodes = list(ast.walk(ast.parse(source)))
    f_string_parts = {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    return [
        (node.lineno, flag)
        for node in nodes
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        for flag in re.findall(r"(?<![\w-])--[a-z][a-z-]*|(?<![\w-])--\Z", node.value)
        if flag in FLAGS or (flag == "--" and node in f_string_parts)
    ]


def test_flag_search_finds_literal_and_computed_flags():
    source = 'f"{path}: add --overwrite."\n"or --no-text"\nf"--{name}"\n"`overwrite`, var(--accent)"'
    assert sorted(find_flags(source)) == [(1, "--overwrite"), (2, "--no-text"), (3, "--")]


def test_no_string_outside_cli_names_a_flag():
    paths = [path for path in PACKAGE_DIRECTORY.rglob("*.py") if path.parent != PACKAGE_DIRECTORY / "cli"]
    paths.remove(PACKAGE_DIRECTORY / "server" / "exports.py")  # writes a command line for the user to run
    assert {path: flags for path in paths if (flags := find_flags(path.read_text("utf-8")))} == {}
