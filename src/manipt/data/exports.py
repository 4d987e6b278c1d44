"""Converts the exports of Label Studio and Hugging Face into label tables."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from manipt.utils.errors import ManiptError
from manipt.utils.files import read_json

from .archives import check_extracted_size, extract_to_cache
from .image_files import has_image_suffix
from .tables import Table, build_table, wrap_table_errors

EXPORT_ADVICE = (
    'export the image classes as "Folder Structure" in Roboflow, "ImageNet 1.0" in CVAT, or CSV '
    "in Label Studio"
)
PARQUET_BATCH_ROWS = 256


def read_json_table(file: Path) -> Table:
    """Read a JSON list of objects, or the tasks of a Label Studio export.

    Raises:
        ManiptError: The file has another structure, such as COCO's.
    """
    content = read_json(file)
    if isinstance(content, dict) and {"images", "annotations"} <= content.keys():
        raise ManiptError(f"{file} is a COCO file, which labels regions; {EXPORT_ADVICE}")
    try:
        return build_table(file, [row for task in content for row in _flatten_task(file, task)])
    except (TypeError, KeyError, AttributeError) as error:
        raise ManiptError(
            f'{file} must be a list such as [{{"path": "1.jpg", "label": "cat"}}], or a Label '
            "Studio export"
        ) from error


def _flatten_task(file: Path, task: Any) -> list[dict[str, object]]:
    """Return a record for each annotation of a task. A model's `predictions` are not labels."""
    if not {"data", "annotations"} <= task.keys():
        return [task]
    records = []
    for annotation in task["annotations"]:
        results = [] if annotation.get("was_cancelled") else annotation["result"]
        choices = {
            result.get("from_name", "choice"): result["value"]["choices"]
            for result in results
            if result["type"] == "choices"
        }
        if choices:
            records.append(task["data"] | choices)
        elif results:
            raise ManiptError(
                f"{file} has annotations of type {results[0]['type']!r}; only those of type "
                "'choices' give the class of an image"
            )
    return records or [task["data"]]


def find_image_column(file: Path, name: str = "") -> str | None:
    """Return the column of a parquet file that stores image bytes, or None if there is none.

    Args:
        file: The parquet file.
        name: The value of `--path-column`, which selects among several such columns.

    Raises:
        ManiptError: The file is invalid, or has several such columns and `name` is none of them.
    """
    import polars

    with wrap_table_errors(file):
        schema = polars.scan_parquet(file, glob=False).collect_schema()
    columns = [
        column
        for column, dtype in schema.items()
        if dtype == polars.Binary
        or (isinstance(dtype, polars.Struct) and "bytes" in dtype.to_schema())
    ]
    if name in columns:
        return name
    if len(columns) > 1:
        raise ManiptError(f"{file} has images in each of {columns}; choose one with --path-column")
    return columns[0] if columns else None


def extract_parquet(source: Path, files: Sequence[Path], column: str) -> Path:
    """Write parquet shards into the cache as an imagefolder, and return its directory.

    Args:
        source: The only shard, or the directory of the shards, whose paths may name splits.
        files: The shards.
        column: The column of image bytes. It becomes `file_name` in each `metadata.jsonl`.

    Raises:
        ManiptError: A shard is invalid, or the images exceed the size limits.
    """

    def write_shards(root: Path) -> None:
        byte_count = image_count = 0
        for file in files:
            directory = root if file == source else root / file.relative_to(source).with_suffix("")
            directory.mkdir(parents=True, exist_ok=True)
            with wrap_table_errors(file), (directory / "metadata.jsonl").open("w") as metadata:
                for index, (content, name, record) in enumerate(_read_shard(file, column)):
                    byte_count += len(content)
                    image_count += 1
                    check_extracted_size(source, byte_count, image_count)
                    if not has_image_suffix(name) or name[0] == "." or len(name.encode()) > 200:
                        name = f"{index}.jpg"
                    while (directory / name).exists():
                        name = f"{index}_{name}"
                    (directory / name).write_bytes(content)
                    print(json.dumps(record | {"file_name": name}, default=str), file=metadata)

    return extract_to_cache(
        files, write_shards, [column, *(str(file.relative_to(source)) for file in files)]
    )


def _read_shard(file: Path, column: str) -> Iterator[tuple[bytes, str, dict[str, object]]]:
    """Yield each row's image bytes, file name and other cells, with class indices as names."""
    import polars

    try:
        metadata = json.loads(polars.read_parquet_metadata(file).get("huggingface", "{}"))
        features = metadata.get("info", {}).get("features", {})
        class_names = {
            key: dict(enumerate(feature["names"]))
            for key, feature in features.items()
            if "names" in feature
        }
    except (ValueError, TypeError, AttributeError) as error:
        raise ManiptError(
            f"the `huggingface` metadata of {file} is invalid; export it again"
        ) from error
    frame = polars.scan_parquet(file, glob=False)
    for batch in frame.collect_batches(chunk_size=PARQUET_BATCH_ROWS):
        for record in batch.iter_rows(named=True):
            image = record.pop(column)
            image = image if isinstance(image, dict) else {"bytes": image}
            for key in class_names.keys() & record.keys():
                record[key] = class_names[key].get(record[key])  # -1 is an unlabelled image
            # Other images and lists of boxes are not needed, and lists of tags are rejected later.
            cells = {
                key: cell for key, cell in record.items() if not isinstance(cell, bytes | dict)
            }
            yield image["bytes"] or b"", PureWindowsPath(image.get("path") or "").name, cells
