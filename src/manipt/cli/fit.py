"""Make a classifier from your images: a directory per class, or a CSV of paths and labels."""

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from manipt.utils.errors import escape_control_characters

from . import classes, flags, summary

if TYPE_CHECKING:
    from manipt.workflows.fit import FittedClassifier


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add = parser.add_argument
    add("source", type=Path)
    add("--output-dir", type=Path, required=True, help="the run's directory")
    add("--overwrite", action="store_true", help="replace its run, once the new one is complete")
    add(
        "--backbone",
        action="append",
        help="default: hf-hub:timm/ViT-B-16-SigLIP2; repeat it to keep the most accurate one",
    )
    add(
        "--encoder",
        action="append",
        dest="encoders",
        metavar="NAME",
        help="a timm model that the head also reads, such as vit_small_patch14_dinov2.lvd142m",
    )
    add("--unlabelled", metavar="SOURCE", help="images to learn from without labels, or `none`")
    add("--classes", nargs="+", help=f"if no image has a label: {classes.HELP}")
    add("--shots", type=int, help="max training images per class (default: all; 16 when tuning)")
    add("--epochs", type=int, help="tune prompts for this long; alone, ManiPT under the head")
    add("--trainer", help="default: KernelHead")
    add("--head", action="store_true", help="put the kernel head on top of --trainer")
    add("--descriptions", type=Path, help="JSON file, such as `manipt describe` writes")
    add("--template", help='default: "a photo of a {}."')
    add("--seed", type=int, help="default: 1")
    add("--set", nargs="+", action="extend", default=[], metavar="KEY VALUE", help="other settings")
    flags.add_image_checks(parser)
    flags.add_hardware(parser)
    flags.add_layout(parser)


def execute(args: argparse.Namespace) -> None:
    """Train a classifier as `args` specifies, and print its accuracy."""
    from manipt.config.load import read_pairs
    from manipt.workflows.fit import fit

    option_names = (
        "trainer",
        "backbone",
        "encoders",
        "unlabelled",
        "shots",
        "epochs",
        "head",
        "descriptions",
        "template",
        "seed",
    )
    options = flags.get_overrides(
        args, *option_names, "overwrite", *flags.IMAGE_CHECKS, *flags.HARDWARE, *flags.LAYOUT
    )
    options["classnames"] = classes.parse_class_names(args.classes)
    model = fit(args.source, args.output_dir, settings=read_pairs(args.set), **options)
    _print_accuracy(model, bool(args.descriptions))
    if not model.tuning_has_effect:
        print(
            "Tuning had no effect: the class texts do not match these images, so the head gives "
            "the prompts no weight. Use plain class names or --descriptions, or drop --epochs."
        )
    counts = {"images": model.trained_on, "unlabelled images": model.unlabelled_count}
    phrases = [f"{count:,} {noun}" for noun, count in counts.items() if count]
    trained_on = f", trained on {' and '.join(phrases)}" if phrases else ""
    print(f"\nSaved in {args.output_dir}{trained_on}.")
    print("That directory shows your photos and their names. To share the model without them:")
    print(f"  manipt export {shlex.quote(str(args.output_dir))} --output-dir MODEL")


def _print_accuracy(model: FittedClassifier, has_descriptions: bool) -> None:
    if model.is_one_class:
        name = escape_control_characters(model.classnames[0])
        print(f"\nThere is one class, {name}, so the model answers `unknown` for other images.")
        print("For several classes, give a directory per class, or name them after --classes.")
    if model.evaluation is None:
        reason = model.manifest.no_test_reason or "no class has enough images"
        print(f"\nNo image could be held out, so there is no accuracy: {reason}.")
        print("Score the run on new images with `manipt evaluate`.")
        return
    if model.is_one_class:
        print(f"Accepted of {model.held_out:,} held-out images")
        print(f"  {summary.format_accuracy(model.evaluation)}")
        summary.print_details(model.evaluation, [])
        return
    if model.tag_thresholds is not None:
        print(f"\nMean average precision on {model.held_out:,} held-out images")
        print(f"  zero-shot {model.zero_shot_mean_average_precision:5.1f}%")
        print(f"  tuned     {model.mean_average_precision:5.1f}%")
        summary.print_tag_metrics(model.evaluation)
        summary.print_details(model.evaluation, model.classnames)
        return
    anchor = "your descriptions" if has_descriptions else f'the template "{model.anchor}"'
    print(f"\nAccuracy on {model.held_out:,} held-out images, with {anchor} as anchor")
    print(f"  zero-shot {model.zero_shot_accuracy:5.1f}%")
    print(f"  tuned     {summary.format_accuracy(model.evaluation)}")
    gain = model.accuracy - model.zero_shot_accuracy
    if model.method.learns and (gain < 0 or (gain == 0 and not model.method.head)):
        print("Tuning did not help here: zero-shot CLIP (--trainer ZeroshotCLIP) is as good.")
    summary.print_details(model.evaluation, model.classnames)
