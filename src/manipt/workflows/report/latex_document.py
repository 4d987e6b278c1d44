"""Assembles a standalone LaTeX document of tables, whose footnotes give each row's source."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from .latex import escape_latex
from .tables import AVERAGE, BUILTIN_SOURCES, DATASET_TITLES, Cell, Row

DOCUMENT = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\IfFileExists{lmodern.sty}{\usepackage{lmodern}}{}
\usepackage[margin=2cm,paperheight=%dcm]{geometry}
\usepackage{amssymb,booktabs,graphicx}
\begin{document}
%s\end{document}
"""
FLOAT = r"""\renewcommand{\thetable}{%s}
\begin{table*}[!ht]
\caption{%s}
\smallskip
\centering\small
\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%%
\begin{tabular}{%s}
\toprule
%s
\bottomrule
\end{tabular}}
\par\smallskip\raggedright\footnotesize
%s
\end{table*}
"""
MAX_PENDING_FLOATS = 8  # LaTeX has a fixed number of slots for them.


def _describe_source(row: Row) -> Iterator[str]:
    if row.paper in BUILTIN_SOURCES:
        yield f"Published in the {row.paper} paper"
    elif row.paper:
        yield "Published" + "".join(f": {note}" for note in row.notes)
    else:
        counts = sorted({cell.seeds for cell in row.cells.values()} - {0})
        seeds = "one seed" if counts == [1] else f"mean of {' and '.join(map(str, counts))} seeds"
        yield f"Our runs, {seeds}"
        if row.changes:
            yield f"Conditions: {', '.join(row.changes)}"
        if row.best:
            yield f"Chosen by validation accuracy: {', '.join(row.swept_pairs)}"


@dataclass
class LatexTable:
    """A `table*` environment under construction.

    Attributes:
        number: The table's number in its paper.
        caption: Plain text.
        with_deviations: Whether a cell shows its deviation over seeds.
        decimal_places: The precision of the cells.
        alignment: The column specification of the `tabular`.
        lines: The source lines between the top and the bottom rule.
        footnotes: Plain text, in the order of their numbers.
        warnings: Those of the rows that the table shows.
    """

    number: str
    caption: str
    with_deviations: bool
    decimal_places: int = 2
    alignment: str = ""
    lines: list[str] = field(default_factory=list)
    footnotes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add_footnotes(self, rows: Iterable[Row]) -> str:
        """Add the footnotes and warnings of one method's `rows`, and return their superscript.

        A footnote that does not apply to all data sets names those that it does.
        """
        rows = list(rows)
        rows = [row for row in rows if row.dataset != AVERAGE] or rows
        datasets_by_note = defaultdict(list)
        for row in rows:
            self.warnings += [f"{row.method} on {row.dataset}: {text}" for text in row.warnings]
            for note in _describe_source(row):
                datasets_by_note[note].append(DATASET_TITLES.get(row.dataset, row.dataset))
        notes = [
            note if len(datasets) == len(rows) else f"{note} ({', '.join(datasets)})"
            for note, datasets in datasets_by_note.items()
        ]
        self.footnotes += [note for note in notes if note not in self.footnotes]
        numbers = sorted(self.footnotes.index(note) + 1 for note in notes)
        return rf"\textsuperscript{{{','.join(map(str, numbers))}}}"

    def format_cell(
        self, cell: Cell | None, rivals: Iterable[Cell | None] = (), underline: bool = False
    ) -> str:
        """Return the source of `cell`.

        Args:
            cell: None prints a dash.
            rivals: The cells of its column, of which the highest is bold.
            underline: Whether the second highest is underlined.
        """
        if cell is None:
            return "--"
        digits = self.decimal_places
        text = f"{cell.mean:.{digits}f}".replace("-", "$-$")
        ranking = sorted({round(rival.mean, digits) for rival in rivals if rival}, reverse=True)
        if round(cell.mean, digits) in ranking[:1]:
            text = rf"\textbf{{{text}}}"
        elif underline and round(cell.mean, digits) in ranking[:2]:
            text = rf"\underline{{{text}}}"
        if self.with_deviations and cell.seeds > 1:
            text += rf"\,{{\scriptsize$\pm${cell.deviation:.{digits}f}}}"
        return text

    def add_line(self, *cells: str) -> None:
        """Append a line of `cells`, which are LaTeX source."""
        self.lines.append(" & ".join(cells) + r" \\")

    def add_header(self, *titles: str) -> None:
        """Append a line of plain-text `titles` and a rule."""
        self.add_line(*map(escape_latex, titles))
        self.lines.append(r"\midrule")

    def add_group_header(self, title: str, groups: Iterable[tuple[str, int]]) -> None:
        """Append a line with `title` and each group's LaTeX title over its number of columns."""
        cells, rules, start = [title], "", 2
        for group, width in groups:
            cells.append(rf"\multicolumn{{{width}}}{{c}}{{{group}}}")
            rules += rf"\cmidrule(lr){{{start}-{start + width - 1}}}"
            start += width
        if self.lines:
            self.lines.append(r"\midrule")
        self.add_line(*cells)
        self.lines.append(rules)

    def render(self) -> str:
        """Return the source of the environment."""
        footnotes = (
            rf"\textsuperscript{{{number}}}{escape_latex(note.removesuffix('.'))}.\par"
            for number, note in enumerate(self.footnotes, 1)
        )
        caption, body = escape_latex(self.caption), "\n".join(self.lines)
        return FLOAT % (self.number, caption, self.alignment, body, "\n".join(footnotes))


def render_document(tables: Sequence[LatexTable]) -> str:
    """Return a document of `tables`. Its page is as tall as the tallest, which cannot be split."""
    heights = (6 + 0.4 * len(table.lines) + 0.8 * len(table.footnotes) for table in tables)
    body = ""
    for number, table in enumerate(tables, 1):
        body += table.render() + ("" if number % MAX_PENDING_FLOATS else "\\clearpage\n")
    return DOCUMENT % (max(28, *heights), body)
