"""Copies classified images into one directory per class, without replacing any file."""

import os
import re
import shutil
import unicodedata
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path

from manipt.data.image_inputs import list_image_files
from manipt.utils.errors import ManiptError
from manipt.utils.files import digest_file

UNSURE_DIRECTORY = "unsure"
MAX_STEM_BYTES = 200  # File systems allow 255, of which a number and a suffix need some.


def _truncate_stem(stem: str) -> str:
    if len(os.fsencode(stem)) <= MAX_STEM_BYTES:
        return stem
    return os.fsencode(stem)[:MAX_STEM_BYTES].decode(errors="ignore")


def _sanitize_name(name: str) -> str:
    """Return `name` as one visible path component that is valid on Linux, macOS and Windows."""
    name = _truncate_stem(re.sub(r'[<>:"/\\|?*\x00-\x1f\x7f\ud800-\udfff]', "_", name))
    name = re.sub(r"^[. ]|[. ]$", "_", name)
    stem = name.partition(".")[0].strip()
    return f"_{name}" if re.fullmatch(r"(?i)con|prn|aux|nul|(com|lpt)\d", stem) else name


def create_directory_names(classnames: Sequence[str]) -> dict[str, str]:
    """Return a distinct directory name for each of `classnames`, also where case is ignored."""
    names, taken = {}, {UNSURE_DIRECTORY}
    # A name that is valid as it is takes precedence, and the order of the classes has no effect.
    for classname in sorted(classnames, key=lambda name: (_sanitize_name(name) != name, name)):
        stem = _sanitize_name(classname)
        for name in chain([stem], (f"{stem}-{number}" for number in count(2))):
            key = unicodedata.normalize("NFC", name).casefold()
            if key not in taken:
                taken.add(key)
                names[classname] = name
                break
    return names


class ImageSorter:
    """Copies images into the subdirectories of `destination`.

    An image whose content was in one of them before is skipped. A second run therefore adds only
    new images, and keeps the corrections that the user has made by moving files.

    Args:
        destination: The parent of the class directories.
        classnames: The model's classes.
        min_probability: The probability below which a prediction counts as unsure.

    Attributes:
        counts: The number of copies in each subdirectory.
        skipped_count: The number of images that were sorted already.

    Raises:
        ManiptError: If a file has the path of one of the directories.
    """

    def __init__(
        self, destination: Path, classnames: Sequence[str], min_probability: float
    ) -> None:
        self.destination = destination.expanduser()
        self.counts = Counter[str]()
        self.skipped_count = 0
        self._min_probability = min_probability
        self._names = create_directory_names(classnames)
        self._directories = [
            self.destination / name for name in (*self._names.values(), UNSURE_DIRECTORY)
        ]
        for directory in (self.destination, *self._directories):
            if os.path.lexists(directory) and not directory.is_dir():
                raise ManiptError(f"{directory} is not a directory; choose another --sort-into")
        self._files_by_size: dict[int, list[Path]] = defaultdict(list)
        self._files_by_digest: dict[str, list[Path]] = defaultdict(list)
        self._unused_names: dict[Path, Iterator[str]] = {}
        for directory in filter(Path.is_dir, self._directories):
            for file in filter(Path.is_file, list_image_files(directory)):
                self._files_by_size[file.stat().st_size].append(file)

    def iterate_inputs(self, sources: Iterable[Path]) -> Iterator[Path]:
        """Yield the image files of `sources`, without the output directories inside them."""
        outputs = {path.resolve() for path in (self.destination, *self._directories)}
        for source in sources:
            root = Path(os.path.expanduser(source)).resolve()  # noqa: PTH111, as in `list_image_files`
            excluded = outputs - {root, *root.parents}
            for file in list_image_files(source):
                if excluded.isdisjoint((file.parent.resolve() / file.name).parents):
                    yield file

    def copy_image(self, path: Path, predictions: Sequence[tuple[str, float]]) -> None:
        """Copy an image into the directory of each prediction.

        Args:
            path: The image file.
            predictions: Its top class, or all its tags, with their probabilities. None, an unknown
                label or a low probability selects UNSURE_DIRECTORY.
        """
        names = [
            self._names.get(label, UNSURE_DIRECTORY)
            if probability >= self._min_probability
            else UNSURE_DIRECTORY
            for label, probability in predictions
        ]
        directories = [
            self.destination / name for name in dict.fromkeys(names or [UNSURE_DIRECTORY])
        ]
        # An input may itself be in an output directory, as when the unsure ones are sorted again.
        if any(
            file.parent in directories or not file.samefile(path)
            for file in self._find_existing_copies(path)
        ):
            self.skipped_count += 1
            return
        for directory in directories:
            self._copy_to_new_file(path, directory)
            self.counts[directory.name] += 1

    def format_summary(self) -> str:
        """Return one line with the numbers of copied, unsure and skipped images."""
        summary = (
            f"Copied {self.counts.total():,} images into {self.destination}, "
            f"{self.counts[UNSURE_DIRECTORY]:,} of them into {UNSURE_DIRECTORY}"
        )
        skipped = f"; {self.skipped_count:,} were there already" if self.skipped_count else ""
        return summary + skipped

    def _find_existing_copies(self, path: Path) -> list[Path]:
        """Return the earlier files with the content of `path`. Only those of its size are read."""
        size = path.stat().st_size
        if size not in self._files_by_size:
            return []
        while self._files_by_size[size]:
            file = self._files_by_size[size].pop()
            self._files_by_digest[digest_file(file)].append(file)
        return self._files_by_digest[digest_file(path)]

    def _copy_to_new_file(self, source: Path, directory: Path) -> None:
        """Copy `source` into `directory`, under the first free name of NAME, NAME-2, NAME-3, ..."""
        directory.mkdir(parents=True, exist_ok=True)
        stem, suffix = _truncate_stem(source.stem), source.suffix
        names = chain([source.name], (f"{stem}-{number}{suffix}" for number in count(2)))
        partial_path = directory / f".{uuid.uuid4().hex}.partial"
        try:
            shutil.copy2(source, partial_path)
            for name in self._unused_names.setdefault(directory / source.name, names):
                try:  # Exclusive creation reserves the name, also against a concurrent run.
                    (directory / name).touch(exist_ok=False)
                except FileExistsError:
                    continue
                partial_path.replace(directory / name)
                return
        finally:
            partial_path.unlink(missing_ok=True)
