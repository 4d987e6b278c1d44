"""The `manipt` command. Each subcommand imports torch only once it runs."""

import argparse
import atexit
import gc
import io
import sys
from collections.abc import Sequence
from functools import cache

from . import (
    data,
    demo,
    describe,
    drift,
    evaluate,
    export,
    fit,
    label,
    predict,
    report,
    reproduce,
    run,
    serve,
    train,
)
from .parser import Parser

COMMANDS = {
    "train": train,
    "run": run,
    "demo": demo,
    "data": data,
    "reproduce": reproduce,
    "report": report,
    "drift": drift,
    "label": label,
    "fit": fit,
    "predict": predict,
    "serve": serve,
    "evaluate": evaluate,
    "describe": describe,
    "export": export,
}


class _VersionAction(argparse.Action):
    """Prints the version. It is looked up lazily, so that other commands start faster."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from importlib.metadata import version

        print(f"manipt {version('manipt')}")
        parser.exit()


def _skip_gc_at_exit() -> None:
    """Skip the final collection, which takes a second, unless Triton would report leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


@cache
def _build_parsers() -> tuple[Parser, Parser]:
    """Return the parser of the subcommands, and that of `--plugin` alone."""
    parser = Parser(prog="manipt", description="Fast prompt tuning for CLIP.")
    parser.add_argument(
        "--version", action=_VersionAction, nargs=0, help="show the version and exit"
    )
    plugin_parser = Parser(prog="manipt", add_help=False, allow_abbrev=False)
    plugin_parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="FILE.py",
        help="Python file or module that registers methods or data sets",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = module.__doc__
        module.add_arguments(
            commands.add_parser(name, help=summary, description=summary, parents=[plugin_parser])
        )
    return parser, plugin_parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run one subcommand.

    Args:
        argv: The command-line arguments. Defaults to `sys.argv[1:]`.

    Raises:
        SystemExit: If the arguments are invalid or the subcommand fails.
    """
    parser, plugin_parser = _build_parsers()
    # Any command takes --plugin at any position, also after KEY VALUE pairs.
    plugin_args, remaining_arguments = plugin_parser.parse_known_args(argv)
    args = parser.parse_args(remaining_arguments)

    from manipt.utils.console import command_context
    from manipt.utils.memory import keep_freed_memory
    from manipt.utils.plugins import request_plugins

    if isinstance(sys.stdout, io.TextIOWrapper):  # any name prints, whatever the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    atexit.register(_skip_gc_at_exit)
    keep_freed_memory()
    with command_context(), request_plugins(plugin_args.plugin):
        COMMANDS[args.command].execute(args)
