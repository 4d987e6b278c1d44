"""Evaluating CoOp on one test set of JPEGs, 100 classes."""

from statistics import median

import torch

from manipt.data import DATASETS
from manipt.data.decoding import PillowDecoder, Request
from manipt.data.image_set import ImageSet
from manipt.data.transforms import EvalTransform
from manipt.inference.batches import BatchLoader, get_default_micro_batch_size, split_into_chunks
from manipt.inference.scoring import predict

from .bench import DEVICE, Bench, measure_seconds, print_row

CLASSES = 100
REFERENCE_BATCH_SIZE = 100  # CoOp's configs test 100 images at a time


@torch.no_grad()
def run(bench: Bench) -> None:
    """Print the evaluation time of the reference, and of manipt with an empty and a warm cache."""
    root = bench.write_data_root(CLASSES, 1, max(1, bench.args.images // CLASSES))
    splits = DATASETS["DescribableTextures"].read(root)
    clip = bench.load_clip()
    method = bench.create_method(clip, "CoOp", CLASSES)
    dtype = bench.dtype if DEVICE.type == "cuda" else torch.float32
    reference = bench.create_reference(method, dtype)

    def create_decoder() -> PillowDecoder:
        images = ImageSet(splits.images, splits.test, "test")
        transform = EvalTransform(clip.backbone.image_size, "bicubic")
        return PillowDecoder(images, transform, workers=8 if DEVICE.type == "cuda" else 0)

    def evaluate_manipt() -> None:
        predict(
            method,
            BatchLoader(clip, create_decoder(), pixels=False),
            get_default_micro_batch_size(clip),
        )

    def evaluate_reference() -> None:
        for views in create_decoder().prefetch(
            map(Request, split_into_chunks(range(len(splits.test)), REFERENCE_BATCH_SIZE))
        ):
            reference.logits(clip.normalize(views[0]).to(dtype)).argmax(1).cpu()

    cold_seconds = measure_seconds(evaluate_manipt)
    rounds = [
        (measure_seconds(evaluate_manipt), measure_seconds(evaluate_reference))
        for _ in range(bench.args.repeats)
    ]
    warm_seconds, reference_seconds = map(median, zip(*rounds, strict=True))
    print_row("Images", "Plain (s)", "First time (s)", "Again (s)", "Speed-up again", header=True)
    print_row(
        len(splits.test),
        reference_seconds,
        cold_seconds,
        warm_seconds,
        f"{reference_seconds / warm_seconds:.0f}x",
    )
