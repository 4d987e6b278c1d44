"""`manipt serve`: its answers, its refusals, and the checks that both servers share."""

import http.client
import io
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests
from PIL import Image

import manipt
from manipt.cli import main, server
from manipt.web.predict_app import create_predict_app

from .support import CLASS_CODES, write_photos
from .test_tag_head import write_tagged_images
from .web_support import TIMEOUT, serve_app

MAX_BODY_BYTES = 100_000


@pytest.fixture(scope="module")
def directory(tmp_path_factory, tiny_model):
    """A directory with `photos`, and a `run` that was trained on them."""
    directory = tmp_path_factory.mktemp("serve")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MANIPT_CACHE_GB", "0")
        photos = write_photos(directory / "photos", count=6)
        manipt.fit(photos, directory / "run", backbone=tiny_model[0], device="cpu")
    Image.effect_noise((90, 50), 80).save(directory / "photos/noise.jpg")
    return directory


@pytest.fixture(scope="module")
def url(directory):
    model = manipt.load(directory / "run", device="cpu")
    with serve_app(create_predict_app(model, MAX_BODY_BYTES, False, ["Models.example"])) as url:
        yield url


@pytest.fixture
def photo(directory):
    return (directory / "photos/0007/0.png").read_bytes()


def assert_server_matches_predict(run, photos, flags, capsys, monkeypatch, top_k=1):
    """Compare the two commands on concurrent requests, and return the labels of each photo."""
    capsys.readouterr()
    main(["predict", str(run), str(photos), "--format=json", f"--top-k={top_k}", *flags])
    expected = json.loads(capsys.readouterr().out)
    responses = []

    def send_requests(app, _):
        def post_photo(entry):
            content = Path(entry["path"]).read_bytes()
            return requests.post(f"{url}/predict?top_k={top_k}", data=content).json()

        with serve_app(app) as url, ThreadPoolExecutor(8) as pool:
            responses.extend(pool.map(post_photo, expected))

    monkeypatch.setattr(server, "run_server", send_requests)
    main(["serve", str(run), "--port=0", *flags])
    assert "Serving at http://127.0.0.1:" in capsys.readouterr().out
    for response, entry in zip(responses, expected, strict=True):
        assert response["predictions"] == [pytest.approx(p, abs=1e-4) for p in entry["predictions"]]
    return [[p["label"] for p in response["predictions"]] for response in responses]


@pytest.mark.parametrize("flags", [[], ["--reject-unknown"]])
def test_answers_equal_those_of_predict(directory, flags, capsys, monkeypatch):
    labels = assert_server_matches_predict(
        directory / "run", directory / "photos", flags, capsys, monkeypatch, top_k=2
    )
    assert (["unknown"] in labels) == bool(flags)


def test_answers_with_tags_equal_those_of_predict(tmp_path, tiny_model, capsys, monkeypatch):
    photos, run = tmp_path / "photos", tmp_path / "run"
    write_tagged_images(photos, 4, seed=0)
    manipt.fit(photos / "tags.csv", run, backbone=tiny_model[0])
    labels = assert_server_matches_predict(run, photos, [], capsys, monkeypatch)
    assert set(map(len, labels)) == {0, 1, 2, 3}


def test_answers_with_one_class_equal_those_of_predict(
    directory, tmp_path, tiny_model, capsys, monkeypatch
):
    photos, run = write_photos(tmp_path / "photos", ["normal"], count=20), tmp_path / "run"
    manipt.fit(photos, run, backbone=tiny_model[0])
    labels = assert_server_matches_predict(run, directory / "photos", [], capsys, monkeypatch)
    assert {label for (label,) in labels} == {"normal", "unknown"}


def test_a_form_gives_the_answer_of_the_bytes(url, photo):
    expected = requests.post(f"{url}/predict", data=photo).json()
    assert expected["predictions"][0]["label"] == "0007"
    assert requests.post(f"{url}/predict", files={"any": photo}).json() == expected


def test_health_and_schema(url):
    expected = {"status": "ok", "classes": sorted(CLASS_CODES), "has_tags": False}
    assert requests.get(f"{url}/health").json() == expected
    assert list(requests.get(f"{url}/openapi.json").json()["paths"]) == ["/health", "/predict"]


def test_invalid_input_gets_its_cause_and_the_server_continues(url, photo):
    oversized_image = io.BytesIO()
    Image.new("1", (9000, 9000)).save(oversized_image, "PNG")
    for arguments, status_code, cause in [
        ({"data": b""}, 400, "is empty"),
        ({"json": {"path": "photo.png"}}, 400, "not an image"),
        ({"data": photo[: len(photo) // 2]}, 400, "truncated"),
        ({"data": oversized_image.getvalue()}, 400, "megapixels"),
        ({"data": b"%!PS-Adobe-3.0 EPSF-3.0\n"}, 400, "PostScript"),
        ({"files": {"a": photo, "b": photo}}, 400, "Too many files"),
        ({"files": {"file": (None, "photo.png")}}, 400, "has no file"),
        ({"data": photo, "headers": {"Content-Type": "multipart/form-data"}}, 400, "boundary"),
        ({"data": photo, "headers": {"Content-Type": "multipart/form-data; boundary=x"}}, 400, ""),
        ({"data": photo, "params": {"top_k": 0}}, 422, "top_k"),
        ({"files": {"file": bytes(MAX_BODY_BYTES)}}, 413, "100,000 bytes"),
    ]:
        response = requests.post(f"{url}/predict", **arguments)
        assert response.status_code == status_code, cause
        assert cause in response.json()["detail"]
    assert requests.post(f"{url}/predict", data=photo).ok


@pytest.mark.parametrize(
    ("header", "body"),
    [
        (("Content-Length", str(10**12)), b""),
        (("Transfer-Encoding", "chunked"), (b"8000\r\n" + bytes(0x8000) + b"\r\n") * 4),
    ],
    ids=["declared", "streamed"],
)
def test_an_oversized_body_is_refused_before_it_ends(url, header, body):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=TIMEOUT)
    connection.putrequest("POST", "/predict")
    connection.putheader(*header)
    connection.endheaders(body)
    assert connection.getresponse().status == 413
    connection.close()


@pytest.mark.parametrize(
    ("headers", "status_code"),
    [
        ({"Host": "localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Host": "models.example", "Origin": "https://models.example"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
    ],
)
def test_host_and_origin_checks(url, headers, status_code):
    response = requests.get(f"{url}/health", headers=headers)
    assert response.status_code == status_code
    assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]
    assert response.headers["Cross-Origin-Resource-Policy"] == "same-origin"
    assert "Access-Control-Allow-Origin" not in response.headers
