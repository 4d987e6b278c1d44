"""Times the labelling page on synthetic features, and compares `serve` with `predict`.

python tools/benchmark_web.py label
python tools/benchmark_web.py serve RUN PHOTOS
"""

import argparse
import json
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import torch
import torch.nn.functional as F
from fastapi import FastAPI
from tabulate import tabulate

import manipt
from manipt.data.image_inputs import list_image_files
from manipt.method import Classes
from manipt.models import find_backbone
from manipt.models.backbone import DEFAULT_BACKBONE
from manipt.runs.build import load_clip
from manipt.web.label_app import create_label_app
from manipt.web.predict_app import create_predict_app
from manipt.web.server import create_server, get_url, open_socket
from manipt.workflows.label.photos import PhotoCollection
from manipt.workflows.label.saving import ModelSaver
from manipt.workflows.label.session import LabelSession
from manipt.workflows.label.store import LabelStore

PHOTO_COUNT = 10_000
CLASS_NAMES = [f"class {index}" for index in range(10)]
LABEL_COUNTS = (80, 300, 1000, 9000)
REPETITION_COUNT = 3
CLIENT_COUNT = 16


@contextmanager
def serve_app(app: FastAPI) -> Iterator[Callable[..., Any]]:
    """Serve `app` on a loopback port, and yield a function that sends it a request."""
    server = create_server(app)
    with open_socket("127.0.0.1", 0) as listener:
        url = get_url(listener)

        def send_request(path: str, body: bytes | None = None) -> Any:
            with urlopen(Request(url + path, body, {"Content-Type": "application/json"})) as reply:
                return json.load(reply)

        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield send_request
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def record_time(samples: list[float]) -> Iterator[None]:
    """Append the block's CPU time in milliseconds, over all threads, to `samples`."""
    start = time.process_time()
    yield
    samples.append(1000 * (time.process_time() - start))


def benchmark_labelling(directory: Path) -> None:
    """Print the median CPU time of each request and of a refit. `directory` receives the table."""
    clip = load_clip(find_backbone(DEFAULT_BACKBONE).without_cropping(), "fp32")
    photos = PhotoCollection(directory, [f"{row}.jpg" for row in range(PHOTO_COUNT)], clip)
    features = photos.feature_set.features
    for chunk in features.view(-1, len(CLASS_NAMES), features.shape[1]):
        chunk.copy_(torch.randn(chunk.shape) + 30 * torch.eye(*chunk.shape))
    features[:, : clip.dim] = F.normalize(features[:, : clip.dim].float())
    photos.is_encoded[:] = True
    rows = []
    with closing(LabelStore(directory / "labels.csv")) as store:
        store.add_classes(CLASS_NAMES)
        session = LabelSession(photos, store, Classes.template)
        app = create_label_app(session, ModelSaver(session, directory / "run"))
        with serve_app(app) as send_request:
            for count in LABEL_COUNTS:
                session.set_labels({photos.ids[r]: CLASS_NAMES[r % 10] for r in range(count)})
                keys = "refit", "review", "page", "accept", "overview", "neighbours"
                samples: dict[str, list[float]] = {key: [] for key in keys}
                for _ in range(REPETITION_COUNT):
                    with record_time(samples["refit"]):
                        session.refit()
                    with record_time(samples["review"]):
                        session.update_review()
                    with record_time(samples["page"]):
                        cards = send_request("api/page")["cards"]
                    labels = {card["id"]: card["suggestions"][0][0] for card in cards}
                    with record_time(samples["accept"]):
                        send_request("api/labels", json.dumps({"labels": labels}).encode())
                    with record_time(samples["overview"]):
                        send_request("api/overview")
                    with record_time(samples["neighbours"]):
                        send_request(f"api/photos/{cards[0]['id']}/neighbours")
                medians = {key: statistics.median(values) for key, values in samples.items()}
                rows.append({"labels": count} | medians)
    print(tabulate(rows, "keys", "github", floatfmt=".0f"))


def benchmark_serving(run: Path, photos: Path) -> None:
    """Print the CPU time per photo without the feature cache. That of `serve` includes clients."""
    os.environ["MANIPT_CACHE_GB"] = "0"
    model, paths = manipt.load(run), list_image_files(photos)
    model.predict(paths[:4])
    predict_times: list[float] = []
    serve_times: list[float] = []
    with (
        serve_app(create_predict_app(model, 2**25)) as send_request,
        ThreadPoolExecutor(CLIENT_COUNT) as pool,
    ):
        for _ in range(REPETITION_COUNT):
            with record_time(predict_times):
                expected = model.predict(paths)
            with record_time(serve_times):
                actual = list(pool.map(lambda p: send_request("predict", p.read_bytes()), paths))
    for name, times in (("predict", predict_times), ("serve", serve_times)):
        print(name, *(f"{total / len(paths):.0f}" for total in times), "CPU ms per photo")
    difference = max(
        abs(response["predictions"][0]["probability"] - predictions[0].probability)
        for response, predictions in zip(actual, expected, strict=True)
    )
    print(f"The largest difference between their probabilities is {difference:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("label")
    serve_parser = commands.add_parser("serve")
    serve_parser.add_argument("run", type=Path)
    serve_parser.add_argument("photos", type=Path)
    args = parser.parse_args()
    if args.command == "serve":
        benchmark_serving(args.run, args.photos)
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            benchmark_labelling(Path(temporary_directory))
