"""`manipt label` from its arguments to the saved model, without a browser."""

import io
import re

import pytest
import requests
from PIL import Image

import manipt
from manipt.cli import main
from manipt.models.vision import VisionTransformer
from manipt.utils.errors import ManiptError
from manipt.web.label_app import create_label_app
from manipt.workflows.label.photos import render_thumbnail
from manipt.workflows.label.startup import open_session

from .support import CLASS_CODES, parse_csv, snapshot_directory, write_photos
from .web_support import serve_app, wait_for_refit, wait_until


@pytest.fixture
def source(tmp_path):
    return write_photos(tmp_path / "photos", count=14)


@pytest.fixture
def start_session(source, tiny_model):
    return lambda **options: open_session(source, backbone=str(tiny_model[0]), **options)


def label_page(session):
    """Give each photo of the next page the name of its directory, and return the labels by path."""
    cards = session.get_page("teach").cards
    session.set_labels({card.id: card.path.split("/")[0] for card in cards})
    wait_for_refit(session)
    return {card.path: card.path.split("/")[0] for card in cards}


def save_model(saver):
    saver.start()
    wait_until(lambda: saver.status.phase != "running")
    return saver.status


def test_saving_trains_on_confirmed_labels_only_and_encodes_nothing(
    start_session, source, tmp_path, monkeypatch
):
    (source / "broken.jpg").write_text("not an image")
    original_files = snapshot_directory(source)
    with start_session(classes=CLASS_CODES) as (session, saver):
        assert wait_for_refit(session).unreadable_count == 1
        assert save_model(saver).phase == "failed"
        labels = label_page(session) | label_page(session)
        cards = session.get_page("teach").cards
        assert len(cards) == 12
        for card in cards:
            assert card.label is None
            assert card.suggestions[0][0] == card.path.split("/")[0]
            assert session.find_neighbours(card.id)[0].label == card.path.split("/")[0]
        with monkeypatch.context() as patch:
            patch.delattr(VisionTransformer, "stem")
            message = save_model(saver).message
        assert re.search(r"photos-run, from 24 labelled and 1\d unlabelled photos.$", message)
        saved_model = manipt.load(tmp_path / "photos-run")
        for card in cards:
            ((prediction,),) = saved_model.predict(source / card.path)
            assert prediction.label == card.suggestions[0][0]
    assert len(parse_csv((source / "labels.csv").read_text())) == len(labels) == 24
    assert snapshot_directory(source).items() >= original_files.items()

    with start_session() as (session, saver):
        assert wait_for_refit(session).labelled_count == 24
        label_page(session)
        label_page(session)
        assert session.get_status().estimate.sample_size == 42
        assert "from 42 labelled photos" in save_model(saver).message
    with pytest.raises(ManiptError, match="holds a run of another source"):
        start_session(labels=tmp_path / "other.csv").__enter__()


def test_imported_labels_can_be_doubtful_until_they_are_kept(start_session, source, tmp_path):
    with start_session(labels=tmp_path / "new.csv", import_labels=source) as (session, _):
        assert wait_for_refit(session).labelled_count == 42
        assert not session.get_status().can_undo
        card = session.get_page("labelled", class_name="0007").cards[0]
        session.set_labels({card.id: "=1+1"})
        wait_for_refit(session)
        assert [doubtful.id for doubtful in session.get_page("doubtful").cards] == [card.id]
        session.keep_labels([card.id])
        assert wait_for_refit(session).doubtful_count == 0
    assert f"photos/{card.path},'=1+1\n" in (tmp_path / "new.csv").read_text()


def test_predictions_are_not_imported_as_labels(start_session, tmp_path):
    table = tmp_path / "predictions.csv"
    table.write_text("path,rank,label,probability\nphotos/0007/0.png,1,cat,0.9\n")
    with pytest.raises(ManiptError, match="not confirmed labels"):
        start_session(import_labels=table).__enter__()


def test_requests_name_photos_only_by_id(start_session, tmp_path):
    (tmp_path / "private.png").write_bytes((tmp_path / "photos/0007/0.png").read_bytes())
    with (
        start_session(classes=["a", "b"]) as (session, saver),
        serve_app(create_label_app(session, saver)) as url,
    ):
        photo_id = session.photos.ids[0]
        assert requests.get(f"{url}/api/photos/{photo_id}/image").content.startswith(b"\xff\xd8")
        for path in ("api/photos/..%2Fprivate.png/image", "static/..%2Fserver.py"):
            assert requests.get(f"{url}/{path}").status_code == 404
        for labels in ({"../private.png": "a"}, {photo_id: "no such class"}):
            assert requests.post(f"{url}/api/labels", json={"labels": labels}).status_code == 400
        response = requests.post(f"{url}/api/labels", data=iter([b" " * 2**19] * 3))
        assert response.status_code == 413
        assert session.get_status().labelled_count == 0


def test_a_thumbnail_is_upright_and_has_no_metadata(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (800, 400)).save(tmp_path / "photo.jpg", exif=exif, comment=b"private")
    content = render_thumbnail(tmp_path / "photo.jpg", 100)

    thumbnail = Image.open(io.BytesIO(content))
    assert (thumbnail.size, dict(thumbnail.getexif())) == ((50, 100), {})
    assert b"private" not in content


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing", "is not a directory"),
        ("photos --output-dir photos/run", "is inside"),
        ("photos --labels photos/0007/0.png", "must be a .csv file"),
        ("photos --template photo", "must contain {}"),
        ("photos --port 70000", "cannot listen"),
    ],
)
def test_invalid_arguments(source, monkeypatch, assert_cli_error, arguments, message):
    monkeypatch.chdir(source.parent)
    assert_cli_error(lambda: main(["label", "--port=0", *arguments.split()]), message)
