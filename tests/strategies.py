"""Hypothesis strategies and a fuzzer for the tests of file readers."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

from manipt import ManiptError
from manipt.utils.names import normalize_class_name

deterministic = settings(max_examples=100, deadline=None, derandomize=True, database=None)

letters = st.characters(exclude_categories=["C", "Z"]) | st.sampled_from(" ,;\"'=_#:{}")
words = st.text(letters, min_size=1, max_size=12).filter(normalize_class_name)
class_name_lists = st.lists(words, min_size=1, max_size=5, unique_by=normalize_class_name)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=10,
)
encodings = st.sampled_from(["utf-8", "utf-8-sig"])
newlines = st.sampled_from(["\n", "\r\n"])

TOKENS = [
    *("path,label\n", "0.jpg", "cat", "train", "OPTIM", "LR", "SEED", "1", "&a ", "*a", "? ", "- "),
    *(": ", "<<", "2020-13-45", "!!int ", "!!bool ", *'[]{},;"\n\r\t\0 '),
]
token_sequences = st.lists(st.sampled_from(TOKENS)).map(lambda tokens: "".join(tokens).encode())


def fuzz_reader(read_file, directory):
    """Assert that, for any file content, `read_file` returns or raises a one-line error."""

    @deterministic
    @given(content=st.binary() | token_sequences)
    @example(content=b"[" * 100_000)
    @example(content=b"a: &a {b: *a}")
    @example(content=b"SEED: 2020-13-45")
    @example(content=b"SEED: !!bool 7")
    @example(content=b"SEED: !!map [1]")
    @example(content=b"path,label\n" + b"x" * 999 + b",cat")
    def check_content(content):
        path = directory / "file"
        path.write_bytes(content)
        try:
            read_file(path)
        except ManiptError as error:
            assert "\n" not in str(error)
        except OSError as error:  # The CLI also prints this as one line.
            assert error.filename

    check_content()
