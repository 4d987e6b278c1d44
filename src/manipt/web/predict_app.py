"""The routes of `manipt serve`."""

import asyncio
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request
from pydantic import BaseModel, Field
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect
from torch import Tensor

from manipt.inference.batches import get_default_micro_batch_size
from manipt.inference.classifier import Classifier
from manipt.utils.errors import ManiptError

from .batcher import Batcher
from .server import create_app

MAX_CONCURRENT_UPLOADS = 64  # Bounds the memory of bodies. Further requests wait unread.
UPLOAD_TIMEOUT = 60  # seconds
POSTSCRIPT_SIGNATURES = (b"%!PS", b"\xc5\xd0\xd3\xc6")  # Pillow passes these to Ghostscript.
BINARY_SCHEMA = {"type": "string", "format": "binary"}
REQUEST_BODY = {
    "required": True,
    "description": "One image: the bytes of its file, or a form with one file in any field.",
    "content": {
        "application/octet-stream": {"schema": BINARY_SCHEMA},
        "multipart/form-data": {
            "schema": {"type": "object", "properties": {"file": BINARY_SCHEMA}}
        },
    },
}


class Prediction(BaseModel):
    """A class or a tag."""

    label: str = Field(description='Its name, or "unknown" for an image of no class.')
    probability: float = Field(description='From 0 to 1. For "unknown", the outlier score.')


class Predictions(BaseModel):
    """The result for one image."""

    predictions: list[Prediction] = Field(description="The most probable first.")


class Health(BaseModel):
    """The loaded model."""

    status: str = Field(description='Always "ok".')
    classes: list[str] = Field(description="The names of its classes or tags.")
    has_tags: bool = Field(description="Whether an image can have several labels, or none.")


class Error(BaseModel):
    """A refused request."""

    detail: str = Field(description="The cause.")


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status_code: {"model": Error, "description": description}
    for status_code, description in {
        400: "The body is not one readable image, or the model cannot reject unknown images.",
        403: "The request comes from another site, or has an unknown Host.",
        408: f"The upload took over {UPLOAD_TIMEOUT} seconds.",
        413: "The body is over --max-upload-mb.",
        422: "A parameter is invalid.",
    }.items()
}


def create_predict_app(
    model: Classifier,
    max_body_bytes: int,
    reject_unknown: bool = False,
    allowed_hosts: Collection[str] = (),
) -> FastAPI:
    """Return the application that serves `model`.

    Args:
        model: The classifier.
        max_body_bytes: The limit on an upload.
        reject_unknown: The default of the query parameter of that name.
        allowed_hosts: The server's host names, besides "localhost".

    Raises:
        ManiptError: If `reject_unknown` is set, and `model` cannot reject unknown images.
    """
    pages = {"/": "predict.html", "/docs": "docs.html"}
    app = create_app("manipt serve", pages, max_body_bytes, allowed_hosts)
    if reject_unknown:
        model.threshold()
    batcher: Batcher[Tensor, Tensor] = Batcher(
        model.logits, get_default_micro_batch_size(model.method.clip)
    )
    decoders = ThreadPoolExecutor(min(8, os.cpu_count() or 1), "decoder")
    upload_slots = asyncio.Semaphore(MAX_CONCURRENT_UPLOADS)

    @app.get("/health")
    async def get_health() -> Health:
        """Report that the model is loaded, and list its classes."""
        has_tags = model.tag_thresholds is not None
        return Health(status="ok", classes=model.classnames, has_tags=has_tags)

    @app.post("/predict", responses=ERROR_RESPONSES, openapi_extra={"requestBody": REQUEST_BODY})
    async def predict_image(
        request: Request,
        top_k: Annotated[
            int, Query(ge=1, description="The number of labels; 1 gives all predicted tags.")
        ] = 1,
        reject_unknown: Annotated[
            bool, Query(description='Whether an image of no class gets the label "unknown".')
        ] = reject_unknown,
    ) -> Predictions:
        """Classify one image, as `manipt predict` does."""
        threshold = model.threshold() if reject_unknown else None
        # Decoding precedes the batch, so that an invalid image does not wait for the model.
        async with upload_slots:
            content = await _read_image(request)
            loop = asyncio.get_running_loop()
            (pixels,) = await loop.run_in_executor(decoders, model.decode_images, [content])
            del content
            if isinstance(pixels, ManiptError):
                raise pixels
        # The transform leaves an image of the model's size unchanged.
        logits = await batcher.submit(pixels)
        predictions = model.select_top_k(logits, top_k, threshold)
        return Predictions(predictions=[Prediction(**p._asdict()) for p in predictions])

    return app


async def _read_image(request: Request) -> bytes:
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT):
            content = await _read_body(request)
    except TimeoutError, ClientDisconnect:
        raise HTTPException(408, f"the upload did not finish in {UPLOAD_TIMEOUT} seconds") from None
    if not content:
        raise ManiptError("the body is empty; send the bytes of an image, or a form with one file")
    if content.startswith(POSTSCRIPT_SIGNATURES):
        raise ManiptError("PostScript is not accepted; send a JPEG, PNG or other raster image")
    return content


async def _read_body(request: Request) -> bytes:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        # `request.body()` would keep the bytes until the response is sent.
        return b"".join([chunk async for chunk in request.stream()])
    async with request.form(max_files=1, max_fields=16) as form:
        for _, value in form.multi_items():
            if isinstance(value, UploadFile):
                return await value.read()
    raise ManiptError("the form has no file; upload one image, as in curl -F file=@photo.jpg")
