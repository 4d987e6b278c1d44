"""Opens a labelling session from the arguments of `manipt label`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from manipt.data.custom.listing import clean_name
from manipt.data.custom.sources import read_source
from manipt.method import METHODS, Classes
from manipt.models import find_backbone
from manipt.runs.build import load_clip
from manipt.runs.directory import RunDirectory
from manipt.utils.console import get_logger
from manipt.utils.errors import ManiptError
from manipt.utils.names import normalize_class_name
from manipt.workflows.backbone_selection import find_default_backbone, find_default_precision

from .photos import PhotoCollection, list_photos
from .saving import ModelSaver, validate_output_directory
from .session import LabelSession
from .store import LabelStore

logger = get_logger(__name__)

DEFAULT_TABLE_NAME = "labels.csv"


@contextmanager
def open_session(
    source: Path,
    *,
    labels: Path | None = None,
    output_dir: Path | None = None,
    classes: Sequence[str] = (),
    import_labels: Path | None = None,
    backbone: str | None = None,
    template: str = Classes.template,
    precision: str | None = None,
    device: str = "",
) -> Iterator[tuple[LabelSession, ModelSaver]]:
    """Yield a running session, and the saver of its model.

    Args:
        source: The directory of the photos.
        labels: The label table. Defaults to `labels.csv` in `source`.
        output_dir: The directory of the saved model. Defaults to `source` with the suffix "-run".
        classes: Class names to add to those of the table.
        import_labels: A source of `fit` whose labels are added for the photos that have none.
        backbone: As for `fit`.
        template: As for `fit`.
        precision: As for `fit`.
        device: As for `fit`.

    Raises:
        ManiptError: If an argument is invalid, or the table is in use or must not be rewritten.
    """
    source = source.expanduser().resolve()
    table_path = (labels or source / DEFAULT_TABLE_NAME).expanduser()
    output_directory = (output_dir or Path(f"{source}-run")).expanduser().resolve()
    if table_path.suffix.lower() != ".csv":
        raise ManiptError(f"--labels must be a .csv file, not {table_path}")
    if output_directory.is_relative_to(source):
        raise ManiptError(f"--output-dir {output_directory} is inside {source}; put it elsewhere")
    if "{}" not in template:
        raise ManiptError(f"--template must contain {{}} for the class name, not {template!r}")
    paths = list_photos(source)
    with closing(LabelStore(table_path)) as store:
        validate_output_directory(output_directory, store.path)
        directory = RunDirectory(output_directory)
        backbone = backbone or find_default_backbone(METHODS["KernelHead"], {}, directory)
        precision = precision or find_default_precision([backbone], directory)
        _add_missing_classes(store, classes)
        if import_labels:
            _import_labels(store, import_labels.expanduser(), [source / path for path in paths])
        store.clear_history()  # The page's undo must not remove all imported labels.
        clip = load_clip(find_backbone(backbone).without_cropping(), precision, device)
        session = LabelSession(PhotoCollection(source, paths, clip), store, template)
        saver = ModelSaver(
            session,
            output_directory,
            backbone=backbone,
            template=template,
            precision=precision,
            device=device,
        )
        with session.run():
            yield session, saver


def _add_missing_classes(store: LabelStore, names: Sequence[str]) -> dict[str, str]:
    """Add those of `names` that `store` lacks, and return the stored spelling of each."""
    keys = {name: normalize_class_name(name) for name in names}
    spellings = {normalize_class_name(name): name for name in store.state.classes}
    new_names = {key: clean_name(name) for name, key in keys.items() if key not in spellings}
    store.add_classes(new_names.values())
    return {name: (spellings | new_names)[key] for name, key in keys.items()}


def _import_labels(store: LabelStore, labelled_source: Path, files: list[Path]) -> None:
    listing = read_source(labelled_source, training=False)
    if listing.predicted:
        raise ManiptError(
            f"{labelled_source} holds a model's predictions, which are not confirmed labels; "
            "once they are checked, delete the column of probabilities"
        )
    names = {(listing.root / e.path).resolve(): e.name for e in listing.examples if e.name}
    labels = {
        Path(os.path.relpath(file, store.path.parent)).as_posix(): names[file.resolve()]
        for file in files
        if file.resolve() in names
    }
    if not labels:
        raise ManiptError(f"{labelled_source} labels none of the photos; check --import-labels")
    spellings = _add_missing_classes(store, sorted(set(labels.values())))
    store.set_labels({path: spellings[name] for path, name in labels.items()}, overwrite=False)
    logger.info(f"{labelled_source} has labels for {len(labels):,} of the photos")
