"""Sorts the runs of an output tree into the report's tables."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from manipt.config.load import FlatConfig, read_pairs
from manipt.workflows.reproduce.ablations import list_ablation_trees, load_studies
from manipt.workflows.reproduce.stages import DATASETS, TARGETS

from .aggregation import aggregate_scores
from .diagnostics import add_warnings
from .published import read_comparable_rows
from .run_records import Skipped
from .scores import (
    read_accuracy_scores,
    read_base2new_scores,
    read_drift_scores,
    read_efficiency_scores,
)
from .sweeps import build_sweep_tables, find_sweep_trees
from .tables import (
    AVERAGE,
    BASE2NEW,
    BUILTIN_SOURCES,
    COLUMNS,
    Cell,
    Row,
    Score,
    Table,
    group_by_extra_inputs,
    sort_by_dataset,
)


def _build_protocol_table(
    protocol: str, rows: list[Row], extra_published: Sequence[Row] = (), swept: Sequence[Row] = ()
) -> Iterator[Table]:
    """Yield a table of `rows` and the published rows on their data sets or those of `swept`."""
    datasets = {AVERAGE, *(row.dataset for row in (*rows, *swept))}
    published = [*read_comparable_rows(protocol), *extra_published]
    if rows or (swept and published):
        columns = dict.fromkeys([*COLUMNS[protocol], *(c for row in rows for c in row.cells)])
        rows = sort_by_dataset(row for row in (*rows, *published) if row.dataset in datasets)
        yield Table(protocol, list(columns), rows, protocol)


def _build_ablation_tables(output_root: Path, skipped: Skipped) -> Iterator[Table]:
    scores_by_root: dict[Path, list[Score]] = {}
    for title, _, variants in load_studies():
        if not any(v.settings and v.get_root(output_root).exists() for v in variants):
            continue
        scores, published = [], []
        for variant in variants:
            root = variant.get_root(output_root)
            if root not in scores_by_root:
                scores_by_root[root] = read_base2new_scores(
                    root, skipped, read_pairs(variant.pairs)
                )
            scores += [
                score._replace(method=variant.name)
                for score in scores_by_root[root]
                if score.run.job.trainer == "ManiPT"
            ]
            if variant.published:
                cells = dict(zip(BASE2NEW, map(Cell, variant.published), strict=True))
                published.append(Row(AVERAGE, variant.name, cells, "ManiPT"))
        rows = aggregate_scores(scores, BASE2NEW, DATASETS)
        yield Table(title, BASE2NEW, sort_by_dataset([*rows, *published]))


def _build_drift_tables(
    trees: dict[Path, FlatConfig], skipped: Skipped, with_alignment: bool
) -> Iterator[Table]:
    scores = [s for root, values in trees.items() for s in read_drift_scores(root, skipped, values)]
    by_rank = [score for score in scores if score.column not in COLUMNS["alignment"]]
    ranks = list(dict.fromkeys(score.column for score in by_rank))
    yield from _build_protocol_table("drift", aggregate_scores(by_rank, ranks, DATASETS))
    if with_alignment:
        alignment = [score for score in scores if score.column in COLUMNS["alignment"]]
        yield from _build_protocol_table("alignment", aggregate_scores(alignment, ["Cosine"], []))


def _split_by_extra_inputs(tables: Sequence[Table]) -> Iterator[Table]:
    """Yield a table for each set of extra inputs that a run or the user's published row has."""
    rows = (row for table in tables for row in table.rows if row.paper not in BUILTIN_SOURCES)
    in_use = {(), *(row.extra_inputs for row in rows)}
    for table in tables:
        for extra_inputs, block in (group_by_extra_inputs(table.rows) or {(): []}).items():
            if extra_inputs in in_use:
                yield replace(table, rows=block, extra_inputs=extra_inputs)


def build_tables(
    output_root: Path,
    skipped: Skipped | None = None,
    extra_published: Sequence[Row] = (),
    requested: Collection[str] = (),
) -> list[Table]:
    """Return a table for each protocol, ablation and sweep that has runs.

    Results with different extra inputs are in different tables of the same title.

    Args:
        output_root: The root of the output tree.
        skipped: Receives each path that cannot be read as a run, with the reason.
        extra_published: Further published base-to-new results.
        requested: The tables `alignment` and `efficiency` are built only if they are named here.
    """
    skipped = {} if skipped is None else skipped
    sweep_trees = find_sweep_trees(output_root, skipped)
    sweeps, tables = build_sweep_tables(sweep_trees, skipped), list[Table]()
    for protocol, scores in read_accuracy_scores(output_root, skipped, {}).items():
        rows = aggregate_scores(scores, COLUMNS[protocol], TARGETS.get(protocol, DATASETS))
        swept = [row for table in sweeps if table.protocol == protocol for row in table.rows]
        published = extra_published if protocol == "base2new" else ()
        tables += _build_protocol_table(protocol, rows, published, swept)
    tables += [*_build_ablation_tables(output_root, skipped), *sweeps]
    add_warnings(tables)

    trees = {root: read_pairs(pairs) for root, pairs in list_ablation_trees(output_root).items()}
    tables += _build_drift_tables(
        {output_root: {}} | trees | sweep_trees, skipped, "alignment" in requested
    )
    if "efficiency" in requested:
        scores = list(read_efficiency_scores(output_root, skipped))
        tables += _build_protocol_table("efficiency", aggregate_scores(scores, [], []))
    return list(_split_by_extra_inputs(tables))
