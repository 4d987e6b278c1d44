"""Escapes text, so that pdflatex prints it verbatim."""

import unicodedata

REPLACEMENTS = {
    **{c: f"\\{c}" for c in "&%$#_{}"},
    **{c: f"{{{c}}}" for c in "[*"},  # After `\\`, these would be parsed as its options.
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"},
    "`": r"\textasciigrave{}",
}
GREEK_LETTERS = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi mathit{o} pi rho "
    "varsigma sigma tau upsilon phi chi psi omega"
)
REPLACEMENTS |= {
    chr(0x3B1 + index): f"$\\{name}$" for index, name in enumerate(GREEK_LETTERS.split())
}


def _escape_character(character: str) -> str:
    """A character that the standard fonts lack would stop pdflatex, so it becomes a code point."""
    if character in REPLACEMENTS:
        return REPLACEMENTS[character]
    if character.isspace():
        return " "
    is_latin = any(character.encode(codec, "ignore") for codec in ("cp1252", "cp1250", "cp1254"))
    return character if is_latin and character.isprintable() else f"(U+{ord(character):04X})"


def escape_latex(text: str) -> str:
    """Return the LaTeX source that prints `text`."""
    return "".join(map(_escape_character, unicodedata.normalize("NFC", text))).replace("--", "-{}-")
