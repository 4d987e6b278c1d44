"""Reads the tables from which the plots in docs/ are generated."""

from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"


def read_first_table(page: str) -> list[dict[str, str]]:
    """Return the rows of the first table in the file `page`, as cells by column heading."""
    text = (DOCS / page).read_text(encoding="utf-8")
    table = next(block for block in text.split("\n\n") if block.startswith("|"))
    header, _, *rows = (
        [cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()
    )
    return [dict(zip(header, row, strict=True)) for row in rows]
