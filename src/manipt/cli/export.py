"""Write a trained run as a model to share, an ONNX graph, class embeddings or merged weights."""

import argparse
from pathlib import Path

from manipt.utils.errors import ManiptError, abbreviate_list, require_extra

from . import classes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `manipt export` to `parser`."""
    parser.add_argument("run", type=Path, help="directory of a training run")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--output-dir", type=Path, help="for what `predict` needs: no photo, file name or path")
    add("--onnx", type=Path, metavar="FILE.onnx", help="for a graph that needs no manipt")
    add("--embeddings", type=Path, metavar="FILE.npz", help="for one vector per class")
    add("--open-clip", type=Path, metavar="DIRECTORY", help="for tuned weights, merged")
    add = parser.add_argument_group("with --onnx").add_argument
    add("--int8", action="store_true", help="store 8-bit weights, and measure the agreement")
    add("--preprocess", action="store_true", help="take RGB images of any size as the input")
    add(
        "--images",
        type=Path,
        nargs="+",
        default=[],
        metavar="PATH",
        help="measure the agreement on these (default with --int8: the run's)",
    )
    classes.add_arguments(parser)


def execute(args: argparse.Namespace) -> None:
    """Export the run `args.run` in the format that `args` selects.

    Raises:
        ManiptError: If the flags conflict, or the export would replace an unrelated file.
    """
    from manipt.workflows.export import export_model
    from manipt.workflows.export_weights import export_embeddings, export_open_clip

    if args.onnx:
        _export_graph(args)
        return
    if args.int8 or args.preprocess or args.images:
        raise ManiptError("--int8, --preprocess and --images apply only to --onnx")
    if args.output_dir:
        if args.classes or args.descriptions or args.weights:
            raise ManiptError(
                "--classes, --descriptions and --weights do not apply to --output-dir"
            )
        files = export_model(args.run.expanduser(), args.output_dir.expanduser())
        print(f"Wrote {' and '.join(map(str, files))}")
        return
    model = classes.open_run(args, args.run, device="cpu", precision="fp32")
    export = export_embeddings if args.embeddings else export_open_clip
    files = export(model, (args.embeddings or args.open_clip).expanduser())
    print(f"Wrote {abbreviate_list(files, len(files))}")


def _export_graph(args: argparse.Namespace) -> None:
    from manipt.workflows.export import export_onnx
    from manipt.workflows.onnx_agreement import measure_agreement, select_images

    if args.onnx.suffix != ".onnx" and args.onnx.exists():
        raise ManiptError(f"{args.onnx} exists and is not an .onnx file; choose another name")
    model = classes.open_run(args, args.run, device="cpu", precision="fp32")
    images = []
    if args.int8 or args.images:
        with require_extra("onnx"):
            import onnxruntime  # noqa: F401
        images = select_images(args.run, args.images)
    files = export_onnx(model, args.onnx, int8=args.int8, preprocess=args.preprocess)
    megabytes = sum(file.stat().st_size for file in files) / 1e6
    names = " and ".join(map(str, files))
    print(f"Wrote {names} ({megabytes:,.1f} MB), for {len(model.classnames)} classes")
    if images:
        equal_count, image_count, max_difference = measure_agreement(model, args.onnx, images)
        print(
            f"It agrees with the model on {equal_count} of {image_count} images "
            f"({equal_count / image_count:.1%}), and no probability differs by more than "
            f"{max_difference:.4f}"
        )
        if not args.images:
            print("The model may have been fitted on these; for new images, add --images PATH")
