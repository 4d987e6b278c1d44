"""The routes of `manipt label`. A request names a photo by its id, and never by a path."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated

from fastapi import Body, FastAPI, Query, Response

from manipt.workflows.label.photos import render_thumbnail
from manipt.workflows.label.saving import ModelSaver, SaveStatus
from manipt.workflows.label.session import Card, LabelSession, Neighbour, Page, Status, View

from .server import create_app

MAX_BODY_BYTES = 2**20
THUMBNAIL_SIZE = 400
PREVIEW_SIZE = 1400


@dataclass
class Overview:
    """Everything that the page shows besides the photos."""

    source: str
    table: str
    session: Status
    save: SaveStatus


def create_label_app(
    session: LabelSession, saver: ModelSaver, allowed_hosts: Collection[str] = ()
) -> FastAPI:
    """Return the application of the labelling page.

    Args:
        session: The running session.
        saver: The saver of its model.
        allowed_hosts: The server's host names, besides "localhost".
    """
    app = create_app("manipt label", {"/": "label.html"}, MAX_BODY_BYTES, allowed_hosts)
    photos = session.photos
    source, table = (
        str(path).encode(errors="replace").decode() for path in (photos.source, session.store.path)
    )

    @app.get("/api/overview")
    def get_overview() -> Overview:
        return Overview(source, table, session.get_status(), saver.status)

    @app.get("/api/page")
    def get_page(
        view: View = "teach", offset: Annotated[int, Query(ge=0)] = 0, class_name: str | None = None
    ) -> Page:
        return session.get_page(view, offset, class_name)

    @app.get("/api/photos/{photo_id}/image")
    def get_image(photo_id: str, large: bool = False) -> Response:
        path = photos.source / photos.paths[session.get_row(photo_id)]
        content = render_thumbnail(path, PREVIEW_SIZE if large else THUMBNAIL_SIZE)
        headers = {"Cache-Control": "private, max-age=600"}
        return Response(content, headers=headers, media_type="image/jpeg")

    @app.get("/api/photos/{photo_id}/neighbours")
    def get_neighbours(photo_id: str) -> list[Neighbour]:
        return session.find_neighbours(photo_id)

    @app.post("/api/labels")
    def set_labels(
        labels: Annotated[dict[str, str | None], Body()], overwrite: Annotated[bool, Body()] = True
    ) -> None:
        session.set_labels(labels, overwrite)

    @app.post("/api/labels/keep")
    def keep_labels(photo_ids: Annotated[list[str], Body(embed=True)]) -> None:
        session.keep_labels(photo_ids)

    @app.post("/api/undo")
    def undo_change() -> list[Card]:
        return session.undo()

    @app.post("/api/classes/add")
    def add_classes(names: Annotated[list[str], Body(embed=True)]) -> None:
        with session.edit() as store:
            store.add_classes(names)

    @app.post("/api/classes/rename")
    def rename_class(
        old_name: Annotated[str, Body(embed=True)], new_name: Annotated[str, Body(embed=True)]
    ) -> None:
        with session.edit() as store:
            store.rename_class(old_name, new_name)

    @app.post("/api/classes/remove")
    def remove_class(name: Annotated[str, Body(embed=True)]) -> None:
        with session.edit() as store:
            store.remove_class(name)

    @app.post("/api/save")
    def save_model() -> None:
        saver.start()

    return app
