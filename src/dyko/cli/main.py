"""The `dyko` command: command discovery, global options and exit codes.

To add a command, add `cli/<name>.py` with a function `<name>` and a constant `HELP_ORDER`. A function
that returns a `CommandOutput` gets `--json`. Every module of this package is imported for `--help`, so a
command imports its workflow inside its function.
"""

import gc
import logging
import math
import os
import pkgutil
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from importlib import import_module
from importlib.metadata import version
from typing import Annotated, Any, get_type_hints

from typer import Context, Exit, Option, Typer
from typer.core import TyperCommand, TyperGroup
from typer.main import get_command

import dyko.cli
from dyko.cli.messages import StderrHandler, render_flags, set_command_parameters
from dyko.cli.output import EXIT_INTERNAL_ERROR, EXIT_INVALID_INPUT, CommandOutput
from dyko.core.errors import InputError
from dyko.core.process import escape_unencodable_output, raise_on_termination

GC_THRESHOLD = 100_000  # allocations
JSON_KEY = "dyko.json"  # in `Context.meta`, which a command shares with its group

logger = logging.getLogger("dyko")


def main(args: list[str] | None = None) -> None:
    """Run the command line `args`, by default `sys.argv[1:]`, and exit with its status."""
    if args is None:  # the process is ours: full collections would slow the large imports
        gc.set_threshold(GC_THRESHOLD)
    escape_unencodable_output()
    logger.handlers = [StderrHandler()]
    logger.setLevel(logging.INFO)
    try:
        with raise_on_termination():
            build_cli()(args, prog_name="dyko")
    except (InputError, OSError) as error:
        if error.__cause__:
            logger.debug("The error was caused by %r.", error.__cause__)
        print(f"Error: {render_flags(str(error))}", file=sys.stderr)
        sys.exit(EXIT_INVALID_INPUT)
    except Exception as error:
        logger.debug("Unhandled exception.", exc_info=True)
        summary = " ".join(f"{type(error).__name__}: {error}".split())
        hint = "" if logger.isEnabledFor(logging.DEBUG) else " Run again with --verbose for the traceback."
        print(f"Internal error ({summary}).{hint}", file=sys.stderr)
        sys.exit(EXIT_INTERNAL_ERROR)
    finally:
        set_command_parameters([])


def build_cli() -> TyperGroup:
    """Build the group of all commands. Each also accepts the group's options for logs and output."""
    app = Typer(
        no_args_is_help=True, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]}
    )
    app.callback()(_declare_global_options)
    functions = find_commands()
    for name, function in functions.items():
        app.command(name, cls=_Command)(function)
    group = get_command(app)
    assert isinstance(group, TyperGroup)
    global_options = {parameter.opts[0]: parameter for parameter in group.params}
    for name, command in group.commands.items():
        if get_type_hints(functions[name]).get("return") is CommandOutput:
            command.params.append(global_options["--json"])
        command.params += [global_options["--quiet"], global_options["--verbose"]]
    return group


def find_commands() -> dict[str, Callable[..., CommandOutput | None]]:
    """Return each command's function by name, sorted by its module's `HELP_ORDER` (last if it has none)."""
    modules = {
        entry.name: import_module(f"dyko.cli.{entry.name}")
        for entry in pkgutil.iter_modules(dyko.cli.__path__)
        if entry.name != "main"
    }
    names = sorted(modules, key=lambda name: getattr(modules[name], "HELP_ORDER", math.inf))
    return {name: getattr(modules[name], name) for name in names if hasattr(modules[name], name)}


class _Command(TyperCommand):
    """A command that shows its parameters as flags in messages, and prints the output that it returns."""

    def invoke(self, ctx: Context) -> None:  # type: ignore[override]
        set_command_parameters(parameter for parameter in self.params if parameter.expose_value)
        is_json = ctx.meta.get(JSON_KEY, False)
        if is_json and not any("--json" in parameter.opts for parameter in self.params):
            raise InputError(f"dyko {self.name} has no JSON output. Omit --json.")
        with redirect_stdout(sys.stderr) if is_json else nullcontext():  # a plug-in or a library may print
            output: CommandOutput | None = super().invoke(ctx)
        if output is None:
            return
        is_quiet = not logger.isEnabledFor(logging.INFO)
        if text := output.format_json() if is_json else output.format_text(is_quiet=is_quiet):
            print(text)
        raise Exit(output.exit_code)


def _print_version(context: Context, is_set: bool) -> None:
    if is_set and not context.resilient_parsing:  # shell completion parses the command line too
        print(f"dyko {version('dyko')}")
        raise Exit


def _enable_json(context: Context, is_set: bool) -> None:
    if is_set:
        context.meta[JSON_KEY] = True


def _disable_info_logs(is_set: bool) -> None:
    if is_set:
        logger.setLevel(logging.WARNING)
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


def _enable_debug_logs(is_set: bool) -> None:
    if is_set:
        logger.setLevel(logging.DEBUG)


def _create_flag(*names: str, callback: Callable[..., None], description: str) -> Any:
    """Create an option that acts through `callback`, and is not passed to the command's function."""
    return Option(*names, callback=callback, expose_value=False, help=description)


def _declare_global_options(
    show_version: Annotated[
        bool, _create_flag("--version", callback=_print_version, description="Show the version.")
    ] = False,
    as_json: Annotated[
        bool, _create_flag("--json", callback=_enable_json, description="Print the result as a JSON object.")
    ] = False,
    quiet: Annotated[
        bool,
        _create_flag(
            "--quiet", "-q", callback=_disable_info_logs, description="Hide progress and the closing summary."
        ),
    ] = False,
    verbose: Annotated[
        bool,
        _create_flag(
            "--verbose",
            callback=_enable_debug_logs,
            description="Show debug logs, and the traceback of an internal error.",
        ),
    ] = False,
) -> None:
    """Classify whole-slide images from a few labeled cases. For research, not for diagnosis."""
