"""Adds descriptions to a JSON file, and refuses a file with any other content."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, takewhile
from pathlib import Path

from manipt.data.descriptions import (
    DescriptionTable,
    get_attributes,
    match_keys,
    read_description_table,
)
from manipt.models.open_clip_files import get_tokenizer
from manipt.utils.console import create_progress_bar
from manipt.utils.errors import ManiptError
from manipt.utils.files import write_json
from manipt.utils.names import normalize_class_name

from .endpoint import MAX_CONCURRENT_REQUESTS, RETRY_ADVICE, ChatClient

QUESTIONS = (
    "What does {} look like?",
    "How can {} be recognised in a photo?",
    "Describe a typical photo of {}.",
    "Which shapes, colours or textures set {} apart?",
    "Write a caption for a picture of {}.",
)
MAX_TOKENS = 75  # CLIP's context length of 77, less the start and end tokens.
FILE_NAME = re.compile(r".*\w\.[A-Za-z]\w{1,3}")
SENTENCE = re.compile(r".+\s.+[.!?]|.+\u3002", re.DOTALL)


def truncate_to_context(text: str) -> str:
    """Return as many whole sentences of `text` as fit in `MAX_TOKENS`, or else as many words."""
    text = " ".join(text.split())
    for boundary in (r"(?<=[.!?])\s", r"\s"):
        ends = (match.start() for match in re.finditer(boundary, f"{text} "))
        fitting = takewhile(lambda end: len(get_tokenizer().encode(text[:end])) <= MAX_TOKENS, ends)
        if length := max(fitting, default=0):
            return text[:length]
    return ""


def complete_descriptions(
    client: ChatClient, names: Sequence[str], output: Path, count: int, topic: str = ""
) -> None:
    """Request the descriptions that a file lacks, and save them as they arrive.

    Args:
        client: The model.
        names: The class names.
        output: The JSON file, which may exist.
        count: The number of descriptions per class.
        topic: What the classes are, such as "a breed of dog".

    Raises:
        ManiptError: If `output` has other content, or a request fails. Earlier replies are kept.
    """
    table = _read_existing(output, names)
    names_by_key = dict(zip(match_keys(table, names, str(output)), names, strict=True))
    requests = [
        (key, QUESTIONS[index % len(QUESTIONS)])
        for key in names_by_key
        for index in range(sum(bool(text.strip()) for text in table.get(key, [])), count)
    ]
    output.parent.mkdir(parents=True, exist_ok=True)

    def describe_class(key: str, question: str) -> str:
        subject = f'"{names_by_key[key].replace("_", " ")}"' + (f" ({topic})" if topic else "")
        description = truncate_to_context(client.request_description(question.format(subject)))
        if not any(map(str.isalpha, description)):
            raise ManiptError(
                f"the reply about {subject:.100} holds no description; {RETRY_ADVICE}, or try "
                "--topic or another --model"
            )
        return description

    with (
        ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool,
        create_progress_bar(len(requests), "description") as bar,
    ):
        for batch in batched(requests, MAX_CONCURRENT_REQUESTS, strict=False):
            futures = {pool.submit(describe_class, key, question): key for key, question in batch}
            succeeded = [future for future in futures if not future.exception()]
            for future in succeeded:
                table.setdefault(futures[future], []).append(future.result())
            if succeeded:
                write_json(output.resolve(), table)
            bar.update(len(succeeded))
            for future in futures:
                future.result()  # Raises the first failure, now that the other replies are saved.


def _read_existing(output: Path, names: Sequence[str]) -> DescriptionTable:
    if not output.exists() or (output.is_file() and not output.stat().st_size):
        return {}
    advice = "it is left as it is, so choose another --output"
    try:
        table = read_description_table(output)
    except ManiptError as error:
        raise ManiptError(
            f'{output} is not a file of descriptions, which must have the form {{"class name": '
            f'["sentence", ...]}}; {advice}'
        ) from error
    if any(map(any, get_attributes(table.values()))):
        raise ManiptError(f"{output} holds a tree of attributes, not plain lists; {advice}")
    if table and not _holds_descriptions(table, names):
        raise ManiptError(f"{output} holds lists of something other than descriptions; {advice}")
    return table


def _holds_descriptions(table: DescriptionTable, names: Sequence[str]) -> bool:
    """Lists of files or of tags have the same structure, so the strings are inspected."""
    texts = [text.strip() for texts in table.values() for text in texts if text.strip()]

    def is_majority(pattern: re.Pattern[str]) -> bool:
        return 2 * sum(bool(pattern.fullmatch(text)) for text in texts) > len(texts)

    shares_a_class = not set(map(normalize_class_name, table)).isdisjoint(
        map(normalize_class_name, names)
    )
    return not is_majority(FILE_NAME) and (shares_a_class or is_majority(SENTENCE))
