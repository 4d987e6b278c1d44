"""Serve a run over HTTP: POST an image to /predict."""

import argparse
from pathlib import Path

from manipt.utils.errors import ManiptError

from . import classes, flags, server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `manipt serve` to `parser`."""
    add = parser.add_argument
    add("run", type=Path, help="directory of a training run")
    classes.add_arguments(parser)
    add("--max-upload-mb", type=int, default=32, metavar="N", help="default: %(default)s")
    flags.add_reject_unknown(parser)
    flags.add_hardware(parser)
    server.add_arguments(parser, default_port=8000)


def execute(args: argparse.Namespace) -> None:
    """Serve the run in `args` until the process is interrupted."""
    if args.max_upload_mb < 1:
        raise ManiptError(f"--max-upload-mb must be at least 1, not {args.max_upload_mb}")
    with server.open_listener(args) as listener:
        from manipt.web.predict_app import create_predict_app
        from manipt.web.server import get_url

        model = classes.open_run(args, args.run, **flags.get_overrides(args, *flags.HARDWARE))
        app = create_predict_app(
            model, args.max_upload_mb * 10**6, args.reject_unknown, server.get_allowed_hosts(args)
        )
        url = get_url(listener)
        print(f"Serving at {url} (Ctrl-C stops). The API is described at {url}docs")
        print(f"  curl --data-binary @photo.jpg {url}predict", flush=True)
        server.run_server(app, listener)
