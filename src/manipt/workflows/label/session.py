"""A labelling session: joins the photos, the labels and the model that is refitted to them."""

import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from manipt.method import Classes, anchors, unit
from manipt.utils.console import get_logger
from manipt.utils.errors import ManiptError, format_one_line

from .estimate import AccuracyEstimate, Review, review_labels
from .model import LiveModel
from .photos import PhotoCollection
from .selection import PAGE_SIZE, compose_page, rank_photos
from .store import LabelState, LabelStore

logger = get_logger(__name__)

View = Literal["teach", "measure", "doubtful", "labelled", "skipped"]
REFIT_TIMEOUT = 0.1  # The seconds that a page waits for the newest model, before it uses the last.
NEIGHBOUR_COUNT = 6
SUGGESTION_COUNT = 3
MAX_LISTED_ERRORS = 20


@dataclass
class Card:
    """A photo. `label` is the user's confirmed class, and `suggestions` are the model's."""

    id: str
    path: str
    label: str | None
    is_skipped: bool
    suggestions: list[tuple[str, float]]  # names and probabilities, the most probable first


@dataclass
class Page:
    """Up to PAGE_SIZE cards, out of the `total_count` photos of a view."""

    cards: list[Card]
    total_count: int


@dataclass
class Neighbour:
    """A labelled photo, and its cosine similarity to another photo."""

    id: str
    path: str
    label: str
    similarity: float


@dataclass
class Status:
    """The progress of a session. `classes` has each name with its number of labels."""

    classes: list[tuple[str, int]]
    photo_count: int
    encoded_count: int
    unreadable_count: int
    unreadable_messages: list[str]
    labelled_count: int
    skipped_count: int
    doubtful_count: int
    estimate: AccuracyEstimate | None
    can_undo: bool
    is_refitting: bool
    error: str


class _Snapshot(NamedTuple):
    """The result of one refit."""

    state: LabelState
    labels: dict[int, int]
    model: LiveModel
    ranking: list[int]


class LabelSession:
    """A thread-safe session. Inside `run`, one thread encodes photos and another one refits.

    Args:
        photos: The photos to label.
        store: Their labels.
        template: The class text, with "{}" for the class name.
    """

    def __init__(self, photos: PhotoCollection, store: LabelStore, template: str) -> None:
        self.photos = photos
        self.store = store
        self._template = template
        prefix = Path(os.path.relpath(photos.source, store.path.parent)).as_posix()
        self._table_paths = [path if prefix == "." else f"{prefix}/{path}" for path in photos.paths]
        self._rows_by_table_path = {path: row for row, path in enumerate(self._table_paths)}
        self._rows_by_id = {photo_id: row for row, photo_id in enumerate(photos.ids)}
        self._text_features: dict[str, Tensor] = {}
        self._snapshot: _Snapshot | None = None
        self._review = Review()
        self._encoding_error = self._refit_error = ""
        self._condition = threading.Condition()  # guards `store` and the following fields
        self._needs_refit = True
        self._is_refitting = False
        self._is_stopped = False

    @contextmanager
    def run(self) -> Iterator[None]:
        """Run the background threads inside the block."""
        threads = [threading.Thread(target=f) for f in (self._encode_photos, self._run_refits)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            with self._condition:
                self._is_stopped = True
                self._condition.notify_all()
            for thread in threads:
                thread.join()

    @contextmanager
    def edit(self) -> Iterator[LabelStore]:
        """Yield the store for exclusive use, and then request a refit if its state has changed."""
        with self._condition:
            state = self.store.state
            try:
                yield self.store
            finally:
                if self.store.state is not state:
                    self._request_refit()

    def get_row(self, photo_id: str) -> int:
        """Return the row of the photo with `photo_id`, or raise a ManiptError."""
        if photo_id not in self._rows_by_id:
            raise ManiptError("this photo is not in the source; reload the page")
        return self._rows_by_id[photo_id]

    def set_labels(self, labels: Mapping[str, str | None], overwrite: bool = True) -> None:
        """Call `LabelStore.set_labels`, with photo ids as the keys of `labels`."""
        paths = {self._table_paths[self.get_row(key)]: name for key, name in labels.items()}
        with self.edit() as store:
            store.set_labels(paths, overwrite)

    def keep_labels(self, photo_ids: Iterable[str]) -> None:
        """Call `LabelStore.keep_labels` for the photos with `photo_ids`."""
        paths = [self._table_paths[self.get_row(photo_id)] for photo_id in photo_ids]
        with self.edit() as store:
            store.keep_labels(paths)

    def undo(self) -> list[Card]:
        """Revert the last change, and return the photos that it affected."""
        with self.edit() as store:
            paths = store.undo()
        return self._create_cards(self._find_rows(paths)[:PAGE_SIZE])

    def get_status(self) -> Status:
        """Return the progress, after loading any edits that another program made to the table."""
        table_error = ""
        try:
            with self.edit() as store:
                store.reload()
        except ManiptError as error:
            table_error = str(error)
        state, errors = self.store.state, self.photos.errors
        counts = Counter(state.labels.values())
        return Status(
            classes=[(name, counts[name]) for name in state.classes],
            photo_count=len(self.photos.paths),
            encoded_count=int(self.photos.is_encoded.sum()),
            unreadable_count=len(errors),
            unreadable_messages=list(errors.values())[:MAX_LISTED_ERRORS],
            labelled_count=len(self._get_labels(state)),
            skipped_count=len(self._find_rows(state.skipped)),
            doubtful_count=len(self._list_doubtful_rows(state)),
            estimate=self._review.estimate,
            can_undo=self.store.can_undo,
            is_refitting=self._needs_refit or self._is_refitting,
            error=table_error or self._encoding_error or self._refit_error,
        )

    def get_page(self, view: View, offset: int = 0, class_name: str | None = None) -> Page:
        """Return a page of photos.

        Args:
            view: "teach" gives the most informative unlabelled photos and a few random ones, and
                "measure" only random ones. Both are empty until the model has the current classes.
            offset: The number of photos to omit, in the other views.
            class_name: Restricts the view "labelled" to one class.
        """
        with self._condition:
            self._condition.wait_for(self._is_snapshot_current, REFIT_TIMEOUT)
            state, snapshot = self.store.state, self._snapshot
        if view in ("teach", "measure"):
            rows = self._list_unlabelled_rows(state)
            if snapshot is None or snapshot.state.classes != state.classes:
                return Page([], len(rows))
            cards = self._create_cards(
                compose_page(rows, snapshot.ranking if view == "teach" else [])
            )
            cards.sort(key=lambda card: [name for name, _ in card.suggestions[:1]])
            return Page(cards, len(rows))
        if view == "doubtful":
            rows = self._list_doubtful_rows(state)
        elif view == "skipped":
            rows = sorted(self._find_rows(state.skipped))
        else:
            labels = self._get_labels(state)
            rows = [row for row in reversed(labels) if class_name in (None, labels[row])]
        return Page(self._create_cards(rows[offset : offset + PAGE_SIZE]), len(rows))

    def find_neighbours(self, photo_id: str) -> list[Neighbour]:
        """Return the labelled photos that are nearest to the one with `photo_id`."""
        row, snapshot, photos = self.get_row(photo_id), self._snapshot, self.photos
        if snapshot is None or not photos.is_encoded[row]:
            return []
        labels = self.store.state.labels
        neighbours = [
            Neighbour(photos.ids[other], photos.paths[other], label, similarity)
            for other, similarity in snapshot.model.find_neighbours(row)
            if (label := labels.get(self._table_paths[other]))
        ]
        return neighbours[:NEIGHBOUR_COUNT]

    def list_unlabelled_paths(self) -> list[str]:
        """Return the table paths of the encoded photos that are neither labelled nor skipped."""
        return [self._table_paths[row] for row in self._list_unlabelled_rows(self.store.state)]

    def refit(self) -> None:
        """Fit the model to the current labels, and rank the other photos."""
        state = self.store.state
        if not state.classes:
            self._snapshot = None
            return
        class_indices = {name: index for index, name in enumerate(state.classes)}
        labels = {
            row: class_indices[name]
            for row, name in self._get_labels(state).items()
            if self.photos.is_encoded[row]
        }
        model = LiveModel(self.photos.feature_set, self._encode_classes(state.classes), labels)
        ranking = rank_photos(model, self._list_unlabelled_rows(state))
        with self._condition:
            self._snapshot = _Snapshot(state, labels, model, ranking)
            self._condition.notify_all()

    def update_review(self) -> None:
        """Compute the accuracy estimate and the doubtful labels of the last refit."""
        if self._snapshot is None:
            self._review = Review()
            return
        state, labels, model, _ = self._snapshot
        excluded_rows = {*self._find_rows(state.skipped), *self.photos.errors}
        self._review = review_labels(model, labels, excluded_rows)

    def _is_snapshot_current(self) -> bool:
        return self._snapshot is not None and self._snapshot.state is self.store.state

    def _find_rows(self, table_paths: Iterable[str]) -> list[int]:
        rows = self._rows_by_table_path
        return [rows[path] for path in table_paths if path in rows]

    def _get_labels(self, state: LabelState) -> dict[int, str]:
        rows = self._rows_by_table_path
        return {rows[path]: name for path, name in state.labels.items() if name and path in rows}

    def _list_unlabelled_rows(self, state: LabelState) -> list[int]:
        mask = self.photos.is_encoded.copy()
        mask[[*self._get_labels(state), *self._find_rows(state.skipped)]] = False
        return mask.nonzero()[0].tolist()

    def _list_doubtful_rows(self, state: LabelState) -> list[int]:
        paths = (self._table_paths[row] for row in self._review.doubtful_rows)
        return self._find_rows(p for p in paths if state.labels.get(p) and p not in state.verified)

    def _create_cards(self, rows: list[int]) -> list[Card]:
        state, snapshot, photos = self.store.state, self._snapshot, self.photos
        cards = {}
        for row in rows:
            path = self._table_paths[row]
            label = state.labels.get(path) or None
            cards[row] = Card(photos.ids[row], photos.paths[row], label, path in state.skipped, [])
        if snapshot and snapshot.state.classes == state.classes:
            encoded_rows = [row for row in rows if photos.is_encoded[row]]
            probabilities = snapshot.model.predict_proba(encoded_rows).tolist()
            for row, values in zip(encoded_rows, probabilities, strict=True):
                pairs = sorted(zip(state.classes, values, strict=True), key=lambda pair: -pair[1])
                cards[row].suggestions = pairs[:SUGGESTION_COUNT] if any(values) else []
        return list(cards.values())

    def _encode_classes(self, names: tuple[str, ...]) -> Tensor:
        new_names = [name for name in names if name not in self._text_features]
        if new_names:
            features = anchors(self.photos.clip, Classes(new_names, self._template), "template")
            self._text_features.update(zip(new_names, unit(features).float().cpu(), strict=True))
        return torch.stack([self._text_features[name] for name in names])

    def _request_refit(self) -> None:
        with self._condition:
            self._needs_refit = True
            self._condition.notify_all()

    def _encode_photos(self) -> None:
        labels = self._get_labels(self.store.state)
        rows = sorted(range(len(self.photos.paths)), key=lambda row: row not in labels)
        refit_count = PAGE_SIZE
        try:
            for _ in self.photos.encode(rows):
                if self._is_stopped:
                    return
                encoded_count = int(self.photos.is_encoded.sum())
                if encoded_count >= refit_count:
                    refit_count = encoded_count + max(PAGE_SIZE, encoded_count // 4)
                    self._request_refit()
        except Exception as error:
            self._encoding_error = f"Encoding stopped: {format_one_line(error)}"
            logger.info(self._encoding_error)
        self._request_refit()

    def _run_refits(self) -> None:
        while True:
            with self._condition:
                self._is_refitting = self._needs_refit
                self._condition.wait_for(lambda: self._needs_refit or self._is_stopped)
                if self._is_stopped:
                    return
                self._is_refitting, self._needs_refit = True, False
            try:
                self.refit()
                self.update_review()
                self._refit_error = ""
            except Exception as error:
                self._refit_error = f"The model could not be fitted: {format_one_line(error)}"
                logger.info(self._refit_error)
