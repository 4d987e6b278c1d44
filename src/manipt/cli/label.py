"""Label a directory of photos in a local page, with a model that learns as you go."""

import argparse
import shlex
import threading
import webbrowser
from pathlib import Path

from manipt.utils.errors import escape_control_characters

from . import classes, flags, server


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `manipt label` to `parser`."""
    add = parser.add_argument
    add("source", type=Path, help="directory of photos, at any depth")
    add("--classes", nargs="+", help=f"{classes.HELP} (default: name them in the page)")
    add("--labels", type=Path, metavar="FILE.csv", help="default: labels.csv in the source")
    add("--import-labels", type=Path, metavar="SOURCE", help="start from labels that `fit` reads")
    add("--output-dir", type=Path, help="where the model is saved (default: SOURCE-run)")
    add("--backbone", help="default: that of `fit`")
    add("--template", help='default: "a photo of a {}."')
    add("--no-browser", action="store_true", help="print the page's URL without opening it")
    flags.add_hardware(parser)
    server.add_arguments(parser, default_port=8001)


def execute(args: argparse.Namespace) -> None:
    """Serve the labelling page until the process is interrupted."""
    with server.open_listener(args) as listener:
        from manipt.web.label_app import create_label_app
        from manipt.web.server import get_url
        from manipt.workflows.label.startup import open_session

        option_names = "labels", "import_labels", "output_dir", "backbone", "template"
        options = flags.get_overrides(args, *option_names, *flags.HARDWARE)
        names = classes.parse_class_names(args.classes) or []
        with open_session(args.source, classes=names, **options) as (session, saver):
            app = create_label_app(session, saver, server.get_allowed_hosts(args))
            url = get_url(listener)
            photo_count = len(session.photos.paths)
            print(f"Label {photo_count:,} photos at {url} (Ctrl-C stops)", flush=True)
            if not args.no_browser:
                # The call blocks while some browsers are running.
                threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
            server.run_server(app, listener)
    if session.store.path.exists():
        table = escape_control_characters(shlex.quote(str(session.store.path)))
        print(f"The labels are in {table}, which `manipt fit` reads.")
