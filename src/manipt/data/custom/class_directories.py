"""Derives classes and splits from the names of directories or files."""

import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from manipt.data.image_files import is_system_file
from manipt.utils.console import get_logger
from manipt.utils.errors import ManiptError, abbreviate_list
from manipt.utils.names import normalize_class_name

from .listing import (
    Example,
    find_mentioned_split,
    find_split_in_path,
    parse_label,
    parse_split_name,
    remove_split_words,
)

logger = get_logger(__name__)

# A split's only subdirectory is not a class if it has one of these names.
WRAPPER_NAMES = re.compile(r"(all )?(images?|imgs?|photos?|data)|unknown|unlabell?ed|.*\bpred\w*")
DATE = re.compile(r"(19|20)\d\d(\D.*|\d{2}|\d{4})?")
TRAILING_NUMBER = re.compile(r"[ _.-]*\d*( ?\(\d+\))?$")


@dataclass
class Node:
    """A directory that contains an image at some depth."""

    path: Path
    files: list[str] = field(default_factory=list)  # direct images, relative to the source
    children: dict[str, Node] = field(default_factory=dict)

    @property
    def class_names(self) -> set[str]:
        """The classes that it would contain if it were a split."""
        return set(map(normalize_class_name, self.unwrap().children))

    def list_images(self) -> list[str]:
        """Return its images at any depth."""
        return self.files + [
            path for child in self.children.values() for path in child.list_images()
        ]

    def label_images(self, name: str, split: str) -> list[Example]:
        """Return its images at any depth as examples of one class and split."""
        label = parse_label(name)
        return [Example(path, label, split) for path in self.list_images()]

    def unwrap(self) -> Node:
        """Skip the extra directories that archives add, as in `seg_train/seg_train`."""
        if self.files or len(self.children) != 1:
            return self
        ((name, child),) = self.children.items()
        is_wrapper = name == self.path.name or WRAPPER_NAMES.fullmatch(normalize_class_name(name))
        return child.unwrap() if is_wrapper or not child.files else self


def read_file_names(images: list[str]) -> list[Example]:
    """Take each class from the file name without its trailing number: `cat.12.jpg` is `cat`."""
    examples = []
    for path in images:
        name = parse_label(TRAILING_NUMBER.sub("", PurePosixPath(path).stem, count=1))
        is_labelled = all(map(parse_label, path.split("/")[:-1]))
        examples.append(Example(path, name if is_labelled else None, find_split_in_path(path)))
    return examples


def read_tree(root: Path, images: list[str], class_level: int = 0) -> list[Example]:
    """Return an example for each of `images`, labelled by its class directory if it has one.

    Args:
        root: The directory that `images` are relative to.
        images: POSIX paths.
        class_level: The depth of the class directories, or 0 to infer it.

    Raises:
        ManiptError: The tree is ambiguous, a class is empty, or an image is in no class.
    """
    if class_level:
        return [_read_path(root, path, class_level) for path in images]
    tree = Node(root)
    for path in images:
        node = tree
        for name in path.split("/")[:-1]:
            node = node.children.get(name) or node.children.setdefault(name, Node(node.path / name))
        node.files.append(path)
    examples = {example.path: example for example in _read_node(tree, 1)}
    return [examples.get(path) or Example(path, None, find_split_in_path(path)) for path in images]


def _read_path(root: Path, path: str, level: int) -> Example:
    names = path.split("/")[:-1]
    if len(names) < level and all(map(parse_label, names)):
        raise ManiptError(f"{root / path} is in no class directory at level {level}; move it")
    splits = [*map(find_mentioned_split, names[: level - 1]), *map(parse_split_name, names[level:])]
    label = parse_label(names[level - 1]) if all(map(parse_label, names[:level])) else None
    return Example(path, label, next(filter(None, splits), "train"))


def _read_node(node: Node, level: int) -> list[Example]:
    if len(node.children) > 1:
        node.children = {name: child for name, child in node.children.items() if parse_label(name)}
    splits = {name: find_mentioned_split(name) for name in node.children if _is_split(name, node)}
    if splits:
        return _read_splits(node, {name: str(split) for name, split in splits.items()}, level)
    child = next(iter(node.children.values()), node)
    if len(node.children) == 1 and not node.files and not child.files:
        return _read_node(child, level + 1)
    return _read_classes(node, level)


def _is_split(name: str, parent: Node) -> bool:
    """Return whether `name` is a split with classes, and not a class such as "test tube"."""
    node = parent.children[name].unwrap()
    if not find_mentioned_split(name) or not node.children:
        return False
    if all(map(parse_split_name, node.children)) and len(node.children) > 1:  # a class with splits
        return False
    siblings = parent.children.keys() - {name}
    contains_siblings = bool(node.class_names & set(map(normalize_class_name, siblings)))
    if node.files:
        return bool(parse_split_name(name)) and (
            any(map(parse_split_name, siblings)) or contains_siblings
        )
    if parse_split_name(name) or contains_siblings:
        return True
    # "seg_train" is a split beside "seg_test", but "train station" is a class beside "harbour".
    return any(
        node.class_names & parent.children[sibling].class_names
        or remove_split_words(sibling) == remove_split_words(name)
        for sibling in siblings
        if find_mentioned_split(sibling) not in (None, find_mentioned_split(name))
    )


def _read_splits(node: Node, splits: dict[str, str], level: int) -> list[Example]:
    classes = {name for split in splits for name in node.children[split].class_names}
    others = {name: child for name, child in node.children.items() if name not in splits}
    examples = []
    if "train" not in splits.values() and classes & set(map(normalize_class_name, others)):
        logger.info(f"The directories beside {abbreviate_list(splits)} are the training split")
        _check_class_directories(node)
        examples = [
            example
            for name, child in others.items()
            for example in child.label_images(name, "train")
        ]
        others = {}
    similar = [name for name, child in others.items() if classes & child.class_names]
    if len(similar) == 1 and len({split == "train" for split in splits.values()}) == 1:
        splits[similar[0]] = "test" if "train" in splits.values() else "train"
    stems = set(map(remove_split_words, splits))
    for name in sorted(others.keys() - splits.keys()):
        # Only a name such as `test`, `seg_test` or `predict` marks a directory as unlabelled.
        is_split = parse_split_name(name) or (
            find_mentioned_split(name) and remove_split_words(name) in stems
        )
        is_class = others[name].class_names or normalize_class_name(name) in classes
        if is_class or not (is_split or WRAPPER_NAMES.fullmatch(normalize_class_name(name))):
            raise ManiptError(
                f"{node.path} has {name} beside {abbreviate_list(splits)}; if those are splits, "
                f"move {name} into one or rename it to unlabeled; if all are classes, give "
                f"--class-level {level}"
            )
    assignments = (f"{name}/ is {split}" for name, split in splits.items())
    logger.info(f"Split by directory: {abbreviate_list(assignments, 6)}")
    for name, split in splits.items():
        split_node = node.children[name].unwrap()
        _check_class_directories(split_node, allow_empty=split != "train")
        for class_name, child in split_node.children.items():
            examples += child.label_images(class_name, split)
    return examples


def _read_classes(node: Node, level: int) -> list[Example]:
    _check_class_directories(node)
    named_splits = {
        name: parse_split_name(name) for name in node.children if parse_split_name(name)
    }
    if "test" in named_splits.values() or {"train", "val"} <= set(named_splits.values()):
        raise ManiptError(
            f"{abbreviate_list(named_splits)} in {node.path} must contain class directories to be "
            "a split; add some, give --class-from-name if the file names start with the class, or "
            f"give --class-level {level} if these are the names of classes"
        )
    # Directories such as `red_train` and `red_test`.
    stems = {name: remove_split_words(name) for name in node.children}
    splits = {name: find_mentioned_split(name) or "train" for name in node.children}
    train_classes = {
        normalize_class_name(stems[name]) for name in splits if splits[name] == "train"
    }
    test_classes = {normalize_class_name(stems[name]) for name in splits if splits[name] != "train"}
    if test_classes and test_classes <= train_classes and all(map(find_mentioned_split, splits)):
        logger.info("Split by the names of the class directories")
        return [
            example
            for name, child in node.children.items()
            for example in child.label_images(stems[name], splits[name])
        ]
    if len(test_classes & train_classes) > 1:
        raise ManiptError(
            f"the classes of {node.path} are either {abbreviate_list(splits, 4)} (give "
            f"--class-level {level}), or {abbreviate_list(sorted(train_classes))} with a test "
            "split (add _train to the names of the training directories)"
        )

    nested_splits = [
        set(map(find_mentioned_split, child.children)) for child in node.children.values()
    ]
    split_class_count = sum(bool(names & {"val", "test"}) for names in nested_splits)
    has_splits = 2 * split_class_count > len(nested_splits)
    if not has_splits:
        _check_class_level(node, level)
    examples = []
    for name, child in node.children.items():
        for example in child.label_images(name, "train"):
            path = example.path.split("/", level)[-1]
            is_test = "test" in map(parse_split_name, path.split("/")[:-1])
            split = find_split_in_path(path) if has_splits else "test" if is_test else "train"
            examples.append(Example(example.path, example.name, split))
    if any(example.split != "train" for example in examples):
        logger.info("Split by the directories inside each class")
    return examples


def _check_class_level(node: Node, level: int) -> None:
    """Raise a ManiptError if shared subdirectory names make the class level ambiguous."""
    if len(node.children) < 2 or any(child.files for child in node.children.values()):
        return
    shared = set.intersection(
        *(set(map(normalize_class_name, c.children)) for c in node.children.values())
    )
    names = sorted(name for name in shared if not DATE.fullmatch(name))
    if len(names) > 1:
        raise ManiptError(
            f"the classes of {node.path} are either {abbreviate_list(node.children)} "
            f"(--class-level {level}) or {abbreviate_list(names)} (--class-level {level + 1}); "
            "give one of these, or name the directories train and test if they are splits"
        )


def _check_class_directories(node: Node, allow_empty: bool = False) -> None:
    if node.files:
        raise ManiptError(
            f"{node.path} has images outside any class directory ({abbreviate_list(node.files)}); "
            "move them, or give --class-from-name if the file names start with the class"
        )
    if allow_empty:
        return
    for path in sorted(node.path.iterdir()):
        is_class = path.is_dir() and parse_label(path.name) and not is_system_file(path.name)
        if is_class and path.name not in node.children:
            raise ManiptError(f"the class directory {path} has no images; add some or remove it")
