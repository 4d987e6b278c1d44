"""Ask an LLM for descriptions of classes, through any OpenAI-compatible endpoint."""

import argparse
from pathlib import Path

from manipt.utils.errors import ManiptError

from . import classes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `manipt describe` to `parser`."""
    add = parser.add_argument
    class_source = parser.add_mutually_exclusive_group(required=True)
    class_source.add_argument("--classes", nargs="+", help=classes.HELP)
    class_source.add_argument(
        "--source", type=Path, help="take the classes from what `manipt fit` reads"
    )
    add("--output", type=Path, required=True, help="JSON file; an existing one is completed")
    add("--base-url", required=True, help="such as http://localhost:11434/v1")
    add("--model", required=True)
    add("--api-key-env", metavar="NAME", help="the environment variable that holds the API key")
    add("--count", type=int, default=10, help="descriptions per class (default: 10)")
    add("--timeout", type=float, default=120, help="seconds per reply (default: 120)")
    add("--topic", default="", help='what the classes are, such as "a breed of dog"')


def execute(args: argparse.Namespace) -> None:
    """Complete the file of descriptions."""
    from manipt.data.custom.sources import list_class_names, read_source
    from manipt.method.base import validate_class_names
    from manipt.workflows.describe.endpoint import ChatClient
    from manipt.workflows.describe.table import complete_descriptions

    if args.count < 1:
        raise ManiptError(f"--count must be at least 1, not {args.count}")
    if not 0 < args.timeout <= 86400:
        raise ManiptError(f"--timeout must be over 0 and at most 86400 seconds, not {args.timeout}")
    names = classes.parse_class_names(args.classes) or list_class_names(
        read_source(args.source.expanduser()).examples
    )
    validate_class_names(names)
    client = ChatClient(args.base_url, args.model, args.api_key_env, args.timeout)
    complete_descriptions(client, names, args.output.expanduser(), args.count, args.topic)
    print(f"{args.output} describes {len(names)} classes; read it before you train on it")
