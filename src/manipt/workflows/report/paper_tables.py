"""Selects the methods, data sets and averages for each numbered table of the papers."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from manipt.utils.errors import ManiptError, create_unknown_name_error
from manipt.utils.extra_inputs import describe_extra_inputs
from manipt.workflows.reproduce.ablations import Study, load_studies
from manipt.workflows.reproduce.stages import DATASETS, SHOTS, TARGETS

from . import paper_layouts as layouts
from .aggregation import average_rows
from .latex import escape_latex
from .latex_document import LatexTable
from .selection import PUBLISHED_SUFFIX, list_candidates, select_rows
from .tables import (
    AVERAGE,
    BASE2NEW,
    BUILTIN_SOURCES,
    COLUMNS,
    DATASET_TITLES,
    PAPERS,
    Row,
    Table,
    group_by_extra_inputs,
    sort_by_dataset,
)

# The trainers whose name differs in the papers.
METHOD_TITLES = {
    "ZeroshotCLIP": "CLIP",
    "ZeroshotCLIP2": "CLIP (ensemble)",
    "LinearProbe": "Linear probe CLIP",
    "SparseKgCoOp": "Sparse-KgCoOp",
    "TwoStageFewShot": "2SFS",
    "CLIPLoRA": "CLIP-LoRA",
    "TipAdapter": "Tip-Adapter",
    "TipAdapterF": "Tip-Adapter-F",
    "ManiPT, LAMBDA=0": "ManiPT, λ=0",
}
BOLD = "The best of each column is in bold."


@dataclass(frozen=True)
class PaperTable:
    """A numbered table of a paper that compares methods.

    Attributes:
        protocol: The title of the report's table that has its rows.
        fill: Its layout.
        caption: Its caption, as plain text.
        columns: The title of each metric, by its name in `Row.cells`.
        averaged: The data sets of the paper's average. Empty if it has none.
        paper: The one of `PAPERS` whose published rows it shows.
        variants: The default methods that have a changed setting in their name.
    """

    protocol: str
    fill: Callable[[LatexTable, layouts.Results], None]
    caption: str
    columns: dict[str, str]
    averaged: Sequence[str]
    paper: str = PAPERS[0]
    variants: Sequence[str] = ()


_BASE2NEW = PaperTable(
    "base2new",
    layouts.fill_panels,
    "Base-to-novel generalization: accuracy in percent on base and novel classes, and their "
    f"harmonic mean (HM). {BOLD}",
    {"Base": "Base", "New": "Novel", "HM": "HM"},
    DATASETS,
)
_TRANSFER = PaperTable(
    "xd",
    layouts.fill_transfer,
    f"Cross-dataset transfer from ImageNet: accuracy in percent. {BOLD}",
    {"Accuracy": "Accuracy"},
    TARGETS["xd"],
)
PAPER_TABLES: dict[str, PaperTable | Study] = {
    "1": _BASE2NEW,
    "2": _TRANSFER,
    "3": replace(
        _TRANSFER,
        protocol="dg",
        caption=f"Domain generalization to ImageNet's variants: accuracy in percent. {BOLD}",
        averaged=TARGETS["dg"],
    ),
    "6": PaperTable(
        "alignment",
        layouts.fill_by_metric,
        "Mean cosine similarity of tuned and frozen image features, and manifold drift at rank 64.",
        {"Cosine": "Mean cosine", "Drift": "Drift"},
        (),
        variants=["ManiPT, LAMBDA=0"],
    ),
    "7": PaperTable(
        "fewshot",
        layouts.fill_blocks,
        "Few-shot accuracy in percent. The best is in bold, and the second best is underlined.",
        {f"{shots}-shot": f"{shots} shots" if shots > 1 else "1 shot" for shots in SHOTS},
        DATASETS,
    ),
    "16": PaperTable(
        "efficiency",
        partial(layouts.fill_blocks, highlight=False),
        "Training time, peak training memory, latency for one image, and learned parameters. "
        "The published rows were measured on an RTX 5090.",
        {column: column for column in COLUMNS["efficiency"]},
        (),
    ),
    "17": PaperTable(
        "drift",
        layouts.fill_by_method,
        "Manifold drift at each PCA rank.",
        {column: column for column in COLUMNS["drift"]},
        DATASETS,
    ),
    **{s.title.partition(":")[0].removeprefix("Table "): s for s in load_studies() if s.header},
}
PAPER_TABLES = {name: PAPER_TABLES[name] for name in sorted(PAPER_TABLES, key=int)} | {
    "sparse2": replace(_BASE2NEW, columns={name: name for name in BASE2NEW}, paper=PAPERS[1]),
    "sparse3": replace(
        _TRANSFER,
        caption=f"{_TRANSFER.caption} The average includes the source.",
        averaged=DATASETS,
        paper=PAPERS[1],
    ),
}


def get_source_title(name: str) -> str:
    """Return the title of the report's table that has the rows of the paper's table `name`.

    Raises:
        ManiptError: If `name` is not a key of `PAPER_TABLES`.
    """
    if name not in PAPER_TABLES:
        raise create_unknown_name_error("table", name, [*PAPER_TABLES, "all"])
    table = PAPER_TABLES[name]
    return table.title if isinstance(table, Study) else table.protocol


def _add_average(
    rows: dict[str, Row], datasets: Sequence[str], keep_printed: bool = False
) -> dict[str, Row]:
    """Return `rows` with their average over `datasets`, or with the paper's if `keep_printed`."""
    if keep_printed and AVERAGE in rows and rows[AVERAGE].paper:
        return rows
    rows = {dataset: row for dataset, row in rows.items() if dataset != AVERAGE}
    if rows and datasets:
        rows[AVERAGE] = average_rows(list(rows.values()), datasets)
    return rows


def _list_default_methods(spec: PaperTable, rows: Sequence[Row]) -> list[str]:
    """Return the paper's methods that have no local runs, and then those that have."""
    local = [row.method for row in rows if not row.paper]
    # The paper's own table has no results with extra inputs.
    other_papers = set() if rows[0].extra_inputs else set(BUILTIN_SOURCES) - {spec.paper}
    published = [r.method for r in rows if r.paper and r.paper not in other_papers]
    names = [name for name in published if name not in local] + local
    # The drift of an ablation or a sweep is under a name such as `ManiPT, LAMBDA=0`.
    if spec.protocol in ("drift", "alignment") and any("=" not in name for name in local):
        variants = [name for name in spec.variants if name in names]
        return [name for name in names if "=" not in name] + variants
    return names


def _resolve_method_name(name: str, rows: Sequence[Row]) -> str:
    """Replace a paper's title in `name` by the trainer's name, which one of `rows` must have."""
    method = name.removesuffix(PUBLISHED_SUFFIX)
    if all(row.method != method for row in rows):
        trainers = {title: trainer for trainer, title in METHOD_TITLES.items()}
        name = trainers.get(method, method) + name.removeprefix(method)
    select_rows(rows, name, prefer_sweeps=False)  # Raises for an unknown name.
    return name


def _build_comparison(
    spec: PaperTable,
    rows: list[Row],
    table: LatexTable,
    names: Sequence[str],
    prefer_sweeps: bool,
    all_rows: list[Row],
) -> None:
    """Fill `table` from `rows`. If no local one is selected, `all_rows` give the data sets."""
    selected = {
        name: select_rows(rows, name, prefer_sweeps, spec.paper)
        for name in names or _list_default_methods(spec, rows)
    }
    local = [
        row for by_dataset in selected.values() for row in by_dataset.values() if not row.paper
    ]
    local = sort_by_dataset(local or (row for row in all_rows if not row.paper))
    datasets = list(dict.fromkeys(row.dataset for row in local if row.dataset != AVERAGE))
    averaged = [name for name in datasets if name in spec.averaged or name not in DATASET_TITLES]
    if len(averaged) < 2 or not spec.averaged:
        averaged = []
    is_complete = set(averaged) == set(spec.averaged)
    # The published rows of `xd` have averages over the targets only.
    keep_printed = is_complete and (spec.protocol != "xd" or averaged == TARGETS["xd"])
    methods = []
    for name, by_dataset in selected.items():
        shown = {key: row for key, row in by_dataset.items() if key in (*datasets, AVERAGE)}
        shown = _add_average(shown, averaged, keep_printed)
        if shown or names:
            method = name.removesuffix(PUBLISHED_SUFFIX)
            label = escape_latex(METHOD_TITLES.get(method, method))
            methods.append((label + table.add_footnotes(shown.values()), shown))
    title = AVERAGE if is_complete else f"{AVERAGE} of {len(averaged)}"
    spec.fill(table, layouts.Results(methods, datasets, spec.columns, title if averaged else ""))


def _build_ablation(study: Study, rows: list[Row], table: LatexTable) -> None:
    """Average each variant over the data sets on which all variants with runs have results."""
    rows = [row for row in rows if not row.paper and row.dataset != AVERAGE]
    selected = {row.method: select_rows(rows, row.method, False) for row in rows}
    datasets = list(dict.fromkeys(row.dataset for row in rows))
    datasets = [name for name in datasets if all(name in s for s in selected.values())] or datasets
    titles = ", ".join(DATASET_TITLES.get(name, name) for name in datasets)
    scope = "the 11 data sets" if datasets == DATASETS else titles
    table.caption = f"Ablation of the {study.title.partition(': ')[2]}, on {scope}. {BOLD}"
    methods = []
    for variant in study.variants:
        shown = {d: row for d, row in selected.get(variant.name, {}).items() if d in datasets}
        marks = {True: r"\checkmark", False: r"$\times$"}
        cells = (escape_latex(c) if isinstance(c, str) else marks[c] for c in variant.labels)
        label = " & ".join(cells) + table.add_footnotes(shown.values())
        methods.append((label, _add_average(shown, datasets)))
    layouts.fill_ablation(table, layouts.Results(methods, datasets, {}, AVERAGE), study.header)


def build_paper_tables(
    name: str,
    tables: Sequence[Table],
    methods: Sequence[str] = (),
    prefer_sweeps: bool = False,
    with_deviations: bool = False,
) -> list[LatexTable]:
    """Return a paper's table over the data sets that have runs, once per set of extra inputs.

    Args:
        name: A key of `PAPER_TABLES`.
        tables: The report's tables.
        methods: The names of the lines, as `select_rows` takes them or as the papers print them.
            By default, the published methods and then the local ones. An ablation ignores them.
        prefer_sweeps: See `select_rows`.
        with_deviations: Whether a cell shows its deviation over seeds.

    Raises:
        ManiptError: If one of `methods` has neither runs nor published results.
    """
    spec, title = PAPER_TABLES[name], get_source_title(name)
    sources = [table for table in tables if title in (table.title, table.protocol)]
    if isinstance(spec, Study):
        rows = [row for table in sources for row in table.rows if row.cells]
    else:
        rows = list_candidates(sources, title)
    if all(row.paper for row in rows):
        return []
    number = re.sub(r"sparse(\d)", r"\1 (Sparse-KgCoOp)", name)
    methods = [] if isinstance(spec, Study) else [_resolve_method_name(m, rows) for m in methods]
    latex_tables = []
    for extra_inputs, block in group_by_extra_inputs(rows).items():
        available = {row.method for row in block}
        available |= {row.method + PUBLISHED_SUFFIX for row in block if row.paper}
        names = [method for method in methods if method in available]
        is_builtin = all(row.paper in BUILTIN_SOURCES for row in block)
        if not names and (methods or is_builtin):
            continue
        table = LatexTable(number, "", with_deviations, sources[0].decimal_places)
        if isinstance(spec, Study):
            _build_ablation(spec, block, table)
        else:
            table.caption = spec.caption
            _build_comparison(spec, block, table, names, prefer_sweeps, rows)
        if extra_inputs:
            table.caption += f" All methods ran {describe_extra_inputs(extra_inputs)}."
        latex_tables.append(table)
    return latex_tables


def create_missing_runs_error(name: str) -> ManiptError:
    """Return the error for a paper's table without runs. It names the command that makes them."""
    title = get_source_title(name)
    commands = {"drift": "drift", "alignment": "drift", "efficiency": "reproduce base2new"}
    command = commands.get(title, f"reproduce {title if title in COLUMNS else 'ablation'}")
    return ManiptError(f"table {name} needs the results of `manipt {command}`, and there are none")
