"""Plots of one run: its confusion matrix, its most confident mistakes and its features."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BytesIO
from itertools import product
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from PIL import ImageOps
from torch import Tensor

from manipt.data.image_files import open_photo
from manipt.inference.tables import PredictionRow
from manipt.utils.errors import ManiptError
from manipt.utils.files import digest_json
from manipt.utils.ownership import find_available_path, write_owned_file

MAX_CLASSES = 30
MAX_MISTAKES = 12
MAX_COLUMNS = 4
MAX_NAME_LENGTH = 150


def find_figure_path(directory: Path, name: str, extension: str = "png") -> Path:
    """Return a path for a figure that replaces no file of the user's.

    Args:
        directory: The output directory.
        name: Any text. It is reduced to a valid file stem.
        extension: The file format.
    """
    stem = "-".join(re.findall(r"[\w.+-]+", name))
    if len(stem.encode()) > MAX_NAME_LENGTH:
        stem = f"{stem.encode()[:MAX_NAME_LENGTH].decode(errors='ignore')}-{digest_json(name)[:8]}"
    return find_available_path(directory / f"{stem}.{extension}")


def get_line_style(index: int) -> dict[str, Any]:
    """Return the colour and dash pattern of line `index`. The pattern changes every ten lines."""
    return {"color": f"C{index % 10}", "linestyle": ("-", "--", ":", "-.")[index // 10 % 4]}


@contextmanager
def create_figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure, and save it to `path` as a file that manipt may replace later.

    Args:
        path: The output file. Its suffix selects the format.
        width: The width in inches.
        height: The height in inches.
    """
    # A name with $ in it stays text. Publishers reject matplotlib's default Type 3 fonts.
    with matplotlib.rc_context({"text.parse_math": False, "pdf.fonttype": 42}):
        figure = Figure(figsize=(width, height), dpi=120, layout="constrained")
        yield figure
        figure.savefig(content := BytesIO(), format=path.suffix.removeprefix("."))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_owned_file(path, content.getvalue())


def plot_features(frozen: Tensor, tuned: Tensor, title: str, path: Path) -> None:
    """Plot the frozen and the tuned image features as scatter plots.

    Args:
        frozen: The frozen features' coordinates [images, dim] along their principal directions.
        tuned: The tuned features' coordinates along the same directions.
        title: The figure's title.
        path: The output file.
    """
    with create_figure(path, 10, 4.5) as figure:
        principal_axes, norm_axes = figure.subplots(1, 2)
        rank = min(64, frozen.shape[1] // 2, len(frozen) // 2)
        for name, coordinates in (("frozen", frozen), ("tuned", tuned)):
            principal_axes.scatter(
                coordinates[:, 0], coordinates[:, 1], s=8, alpha=0.5, label=name, linewidths=0
            )
            norms = coordinates[:, :rank].norm(dim=1), coordinates[:, rank:].norm(dim=1)
            norm_axes.scatter(*norms, s=8, alpha=0.5, linewidths=0)
        principal_axes.set(xlabel="first principal direction", ylabel="second principal direction")
        norm_axes.set(
            xlabel=f"length within the first {rank} directions", ylabel="length outside them"
        )
        principal_axes.legend(markerscale=2)
        figure.suptitle(title)


def _can_render(text: str) -> bool:
    font = get_font(findfont(FontProperties()))
    return all(font.get_char_index(ord(letter)) for letter in text)


def _create_caption(name: str, numbered_names: dict[int, str]) -> str:
    """Return `name`, or a number from `numbered_names` if the font lacks one of its glyphs."""
    if _can_render(name):
        return name[:24]
    number = next(
        (n for n, numbered_name in numbered_names.items() if numbered_name == name),
        len(numbered_names) + 1,
    )
    numbered_names[number] = name
    return f"#{number}"


def plot_confusion_matrix(
    per_class: list[dict[str, Any]],
    directory: Path,
    numbered_names: dict[int, str],
    suffix: str = "",
) -> Path:
    """Plot the confusion matrix of the first MAX_CLASSES classes.

    Args:
        per_class: The rows of `count_per_class` in results.json, the weakest first.
        directory: The output directory.
        numbered_names: Receives the class names that the font cannot render, by their numbers.
        suffix: Appended to the file's stem.

    Returns:
        The path of the PNG file.
    """
    rows = sorted(per_class[:MAX_CLASSES], key=lambda row: row["name"])
    names = [row["name"] for row in rows]
    predicted_names = [name for row in rows for name in row["mistaken_for"]]
    columns = list(dict.fromkeys(names + predicted_names))[: 2 * MAX_CLASSES]
    counts = [
        [{**row["mistaken_for"], row["name"]: row["correct"]}.get(name, 0) for name in columns]
        for row in rows
    ]
    fractions = [
        [count / row["total"] for count in row_counts]
        for row, row_counts in zip(rows, counts, strict=True)
    ]
    ticks = [_create_caption(name, numbered_names) for name in columns]
    path = find_figure_path(directory, f"confusion{suffix}")
    with create_figure(path, 3 + 0.35 * len(columns), 2.5 + 0.35 * len(rows)) as figure:
        axes = figure.subplots()
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
        for y, x in product(range(len(rows)), range(len(columns))):
            if counts[y][x]:
                colour = "white" if fractions[y][x] > 0.5 else "black"
                axes.text(x, y, counts[y][x], ha="center", va="center", color=colour, fontsize=8)
        axes.set_xticks(range(len(columns)), ticks, rotation=90)
        axes.set_yticks(range(len(rows)), ticks[: len(rows)])
        title = "Held-out images" + (
            f" of the {MAX_CLASSES} weakest classes" if len(per_class) > MAX_CLASSES else ""
        )
        axes.set(xlabel="predicted", ylabel="true class", title=title)
    return path


def plot_mistakes(
    mistakes: Sequence[PredictionRow],
    image_root: Path,
    directory: Path,
    numbered_names: dict[int, str],
    suffix: str = "",
) -> Path:
    """Plot the first MAX_MISTAKES misclassified images, with their paths and labels.

    Args:
        mistakes: The wrong predictions.
        image_root: The directory that their paths are relative to.
        directory: The output directory.
        numbered_names: Receives the class names that the font cannot render, by their numbers.
        suffix: Appended to the file's stem.

    Returns:
        The path of the PNG file.
    """
    rows = mistakes[:MAX_MISTAKES]
    path = find_figure_path(directory, f"mistakes{suffix}")
    column_count = min(MAX_COLUMNS, len(rows))
    row_count = -(-len(rows) // column_count)
    with create_figure(path, 2.4 * column_count, 2.7 * row_count) as figure:
        for index, row in enumerate(rows, 1):
            axes = figure.add_subplot(row_count, column_count, index, xticks=[], yticks=[])
            with suppress(ManiptError):  # The file may have moved since it was scored.
                axes.imshow(
                    ImageOps.pad(open_photo(image_root / row.path), (240, 240), color="white")
                )
            true_caption, predicted_caption = (
                _create_caption(name, numbered_names) for name in (row.true_label, row.label)
            )
            axes.set_title(
                f"{true_caption}\ntaken for {predicted_caption} ({row.probability:.0%})", fontsize=9
            )
            axes.set_xlabel(row.path[-36:] if _can_render(row.path) else "", fontsize=7)
    return path
