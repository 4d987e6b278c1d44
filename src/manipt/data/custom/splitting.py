"""Splits a user's images into training and test images, with each group in one split."""

from collections import Counter, defaultdict
from collections.abc import Callable, Set
from dataclasses import replace

import numpy as np

from manipt.utils.console import get_logger
from manipt.utils.errors import ManiptError, abbreviate_list

from .groups import generate_keys, link_equal_keys, link_similar_images
from .images import SourceImages
from .manifest import Manifest
from .neighbours import Floats, find_components
from .sources import list_class_names
from .tag_sets import select_rarest_tags

logger = get_logger(__name__)

HELD_OUT_FRACTION = 0.2
MAX_SCORED_PER_CLASS = 50
MAX_SMALL_CLASS_SIZE = 5  # A class of up to this many groups holds out exactly one.

# Returns a unit feature vector for each image in `SourceImages.distinct`, or None to do without.
FeatureExtractor = Callable[[SourceImages], Floats | None]


def group_images(
    images: SourceImages,
    find_related: bool = True,
    extract_features: FeatureExtractor | None = None,
) -> dict[int, int]:
    """Return the group of each index in `images.distinct`.

    Args:
        images: The images of a source.
        find_related: Whether names and similarity relate images, besides the group column.
        extract_features: Supplies the features that are compared in addition to the thumbnails.
    """
    indices = images.distinct
    # A duplicate's own group value and file name relate its original too.
    keys = generate_keys(images.examples, use_names=find_related)
    pairs = link_equal_keys((images.originals[index], key) for index, key in keys)
    if find_related:
        examples = [images.examples[index] for index in indices]
        features = extract_features(images) if extract_features else None
        similar = link_similar_images(examples, images.signatures[indices], features)
        pairs = np.concatenate([pairs, np.array(indices, np.intp)[similar]], 1)
    components = find_components(len(images.examples), pairs).tolist()
    return {index: components[index] for index in indices}


def split_images(
    images: SourceImages, groups: dict[int, int], seen_indices: Set[int] = frozenset()
) -> Manifest:
    """Use the source's test or validation split, or else hold out a fraction of each class.

    Args:
        images: The images of a source.
        groups: The result of `group_images`.
        seen_indices: The images that must not be held out, since the run starts from a model that
            has been trained on them.

    Returns:
        The manifest, with `no_test_reason` if no image can be held out.

    Raises:
        ManiptError: If a class has no training image.
    """
    labels = {index: images.get_labels(index) for index in images.distinct}
    splits = {index: images.examples[index].split for index in images.distinct}
    _require_training_images(images, _collect_trained_names(splits, labels))
    if "test" not in splits.values():
        splits = {index: "test" if split == "val" else split for index, split in splits.items()}
    if "test" in splits.values():
        changes, reason = _separate_declared_splits(splits, labels, groups)
    else:
        logger.info("There is no test split, so about a fifth of each class is held out")
        pixels = images.signatures["pixels"].astype(str).tolist()
        names = {index: str(images.examples[index].name) for index in images.distinct}
        strata = select_rarest_tags(names) if images.has_tags else names
        changes, reason = _hold_out(strata, groups, pixels, seen_indices)
    return replace(images.create_manifest(splits | changes, groups), no_test_reason=reason)


def _collect_trained_names(splits: dict[int, str], labels: dict[int, tuple[str, ...]]) -> set[str]:
    return {name for index, split in splits.items() if split == "train" for name in labels[index]}


def _require_training_images(images: SourceImages, trained_names: set[str]) -> None:
    missing_names = sorted(set(list_class_names(images.examples, images.has_tags)) - trained_names)
    if missing_names:
        cause = "invalid or also a test image" if images.invalid else "also a test image"
        raise ManiptError(
            f"each training image of {abbreviate_list(missing_names)} is {cause}; add others"
        )


def _separate_declared_splits(
    splits: dict[int, str], labels: dict[int, tuple[str, ...]], groups: dict[int, int]
) -> tuple[dict[int, str], str]:
    """Return the changed splits, and the reason if no test image is left.

    The test split stays whole. Images related to it are excluded from the scored model's training.
    """
    test_groups = {groups[index] for index, split in splits.items() if split == "test"}
    train_groups = {groups[index] for index, split in splits.items() if split == "train"}
    changes = {
        index: "reserve"
        for index, split in splits.items()
        if (split != "test" and groups[index] in test_groups)
        or (split == "val" and groups[index] in train_groups)
    }
    all_names = {name for names in labels.values() for name in names}
    missing_names = sorted(all_names - _collect_trained_names(splits | changes, labels))
    if missing_names:
        reason = (
            f"every training image of {abbreviate_list(missing_names)} is related to a test image"
        )
        return {index: "reserve" for index, split in splits.items() if split != "train"}, reason
    count = sum(splits[index] == "train" for index in changes)
    if count:
        logger.info(f"Training images that are left out while related images are scored: {count:,}")
    return changes, ""


def _hold_out(
    labels: dict[int, str], groups: dict[int, int], pixels: list[str], seen_indices: Set[int]
) -> tuple[dict[int, str], str]:
    """Return the splits of the held-out images, and the reason if there are none.

    A group's pixel hash decides its split, so that adding images changes no existing assignment.
    The exceptions give each class a group in each split.
    """
    members = defaultdict(list)
    for index in sorted(labels, key=lambda index: pixels[index][::-1]):
        members[groups[index]].append(index)
    # The first member is chosen by the end of its hash, so the start is still uniform.
    hashes = {group: pixels[indices[0]] for group, indices in members.items()}
    class_groups: dict[str, Counter[int]] = defaultdict(Counter)
    for group in sorted(members, key=hashes.__getitem__):
        for index in members[group]:
            class_groups[labels[index]][group] += 1

    seen_groups = {groups[index] for index in seen_indices if index in groups}
    training_counts = {name: len(sizes) for name, sizes in class_groups.items()}
    held_out: set[int] = set()
    for name in sorted(class_groups):
        sizes = class_groups[name]
        image_count = sizes.total()
        candidates = [group for group in sizes if group not in seen_groups]
        target = sum(int(hashes[group][:8], 16) < HELD_OUT_FRACTION * 16**8 for group in candidates)
        target = max(1, target) if len(sizes) > MAX_SMALL_CLASS_SIZE else 1
        # A group with most images of its class is held out only if no other one can be.
        for group in sorted(candidates, key=lambda group: 2 * sizes[group] > image_count):
            if len(sizes) - training_counts[name] >= target:
                break
            names = {labels[index] for index in members[group]}
            if group not in held_out and all(training_counts[other] > 1 for other in names):
                held_out.add(group)
                for other in names:
                    training_counts[other] -= 1

    splittable = [name for name, sizes in class_groups.items() if sizes.total() > 1]
    if not splittable:
        return {}, "each class has only one image"
    unscored = sorted(n for n in splittable if training_counts[n] == len(class_groups[n]))
    if 2 * len(unscored) > len(splittable) and not seen_indices:
        return {}, (
            f"the images of {abbreviate_list(unscored)} are related to each other (one burst, "
            "video or group), so a held-out image would have a related one in training"
        )
    # The scored images are spread over the groups, so that no long video fills the quota.
    ranked = sorted((r, hashes[g], index) for g in held_out for r, index in enumerate(members[g]))
    splits = {}
    counts: Counter[str] = Counter()
    for *_, index in ranked:
        counts[labels[index]] += 1
        splits[index] = "test" if counts[labels[index]] <= MAX_SCORED_PER_CLASS else "reserve"
    return splits, ""
