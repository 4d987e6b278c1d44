"""Encodes a user's images before they are split, so that related ones can be found."""

import torch
import torch.nn.functional as F

from manipt.config import CfgNode
from manipt.data import Item
from manipt.data.custom.images import SourceImages
from manipt.data.custom.neighbours import Floats
from manipt.data.custom.signatures import ResizedImageCache
from manipt.data.custom.unlabelled import UNLABELLED_SPLIT
from manipt.data.decoding import PillowDecoder
from manipt.data.image_set import ImageSet
from manipt.inference.batches import BatchLoader, get_default_micro_batch_size
from manipt.inference.scoring import map_images
from manipt.method.head import extract_head_features, normalize_blocks
from manipt.models import Backbone
from manipt.runs.build import load_clip
from manipt.runs.settings import get_method_and_settings

MAX_EXTRA_IMAGES = 5000  # A larger source is encoded only if the run needs all of its features.
PROJECTED_DIM = 512
CHUNK_SIZE = 1024


def extract_similarity_features(
    cfg: CfgNode, backbone: Backbone, resized: ResizedImageCache, images: SourceImages
) -> Floats | None:
    """Encode the distinct images of a source.

    Each vector combines the final feature and the mean inner activations, neither of which depends
    on spatial position. The pass fills the feature cache, which the run reads later.

    Args:
        cfg: The run's configuration.
        backbone: The frozen model.
        resized: The images that are already decoded.
        images: The images of the source.

    Returns:
        A unit vector per index in `images.distinct`, or None if the method does not learn or the
        source has more than MAX_EXTRA_IMAGES labelled images.
    """
    method_class, settings = get_method_and_settings(cfg)
    encodes_all = cfg.MODEL.KERNEL_HEAD and cfg.DATASET.REFIT_SHOTS < 0
    labelled_count = sum(images.examples[i].split != UNLABELLED_SPLIT for i in images.distinct)
    if not method_class.learns or (labelled_count > MAX_EXTRA_IMAGES and not encodes_all):
        return None
    clip = load_clip(backbone, settings.PREC, cfg.DEVICE, cfg.USE_CUDA, cfg.MODEL.COMPILE)
    digests = {images.examples[index].path: images.digests[index] for index in images.distinct}
    image_set = ImageSet(images.root, [Item(path, 0) for path in digests], "train", True, digests)
    is_gpu = clip.device.type in ("cuda", "mps")
    workers = cfg.DATALOADER.NUM_WORKERS if is_gpu else 0
    decoder = PillowDecoder(image_set, resized.transform, workers=workers, ready=resized.pixels)
    sizes = [clip.dim, clip.vision.inner_sizes[0]]
    (features,) = map_images(
        lambda batch: [extract_head_features(batch)[:, : sum(sizes)].half()],
        BatchLoader(clip, decoder, pixels=False, inner=True),
        range(len(image_set)),
        cfg.DATALOADER.MICRO_BATCH or get_default_micro_batch_size(clip),
    )
    scale, centre = torch.std_mean(features[:: len(features) // CHUNK_SIZE + 1].float(), 0)
    scale[: clip.dim] = 1
    # A random projection keeps distances to within a few percent.
    generator = torch.Generator().manual_seed(0)
    projection = torch.randn(sum(sizes), PROJECTED_DIM, generator=generator)
    vectors = []
    for chunk in features.split(CHUNK_SIZE):
        blocks = normalize_blocks(chunk, centre, scale + 1e-6, sizes)
        vectors.append(F.normalize(torch.cat(blocks, 1) @ projection))
    return torch.cat(vectors).numpy()
