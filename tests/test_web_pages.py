"""The pages of `manipt label` and `manipt serve`, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

import manipt
from manipt.web.label_app import create_label_app
from manipt.web.predict_app import create_predict_app
from manipt.workflows.label.startup import open_session

from .support import parse_csv, write_photos
from .web_support import launch_chromium, serve_app, wait_for_refit, wait_until

CLASS_NAMES = ["red", "<img src=x onerror=alert(1)>", "blue"]


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page that must raise no error, and must not violate its content security policy."""
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda m: "Content Security" in m.text and errors.append(m.text))
        yield page
        assert not errors


@pytest.fixture
def labelling(tmp_path, tiny_model):
    """The session and the URL of 42 photos, whose directories are named after their classes."""
    source = write_photos(tmp_path / "photos", CLASS_NAMES, count=14)
    with (
        open_session(source, backbone=str(tiny_model[0])) as (session, saver),
        serve_app(create_label_app(session, saver)) as url,
    ):
        wait_for_refit(session)
        yield session, url


def read_labels(session):
    return {row["path"]: row["label"] for row in parse_csv(session.store.path.read_text())}


def wait_for_photos(page):
    """Return the paths of a page of suggestions, once its images are loaded."""
    expect(page.locator(".card[data-state=suggested]")).to_have_count(12)
    images = page.locator(".card img")
    wait_until(lambda: images.evaluate_all("images => images.every(i => i.naturalWidth > 0)"))
    return images.evaluate_all("images => images.map(image => image.alt)")


def press_tab_until_focused(page, locator):
    for _ in range(40):
        page.keyboard.press("Shift+Tab")
        if locator.evaluate("element => element === document.activeElement"):
            return
    pytest.fail(f"the keyboard does not reach {locator}")


def test_labelling_by_keyboard_alone(page, labelling, tmp_path):
    session, url = labelling
    press, count = page.keyboard.press, page.locator("#labelled-count")
    page.goto(url)
    expect(page.get_by_label("Add classes")).to_be_focused()
    page.keyboard.type(", ".join(CLASS_NAMES) + "\n")
    paths = wait_for_photos(page)
    expect(page.locator("#classes .name")).to_have_text(CLASS_NAMES)
    assert read_labels(session) == {}

    expected = {path: path.split("/")[0] for path in paths}
    page.keyboard.type("".join(str(CLASS_NAMES.index(name) + 1) for name in expected.values()))
    expect(count).to_have_text("12")
    assert read_labels(session) == expected
    wait_for_refit(session)
    press("Enter")
    paths = wait_for_photos(page)

    press("ArrowDown")
    press("s")
    expect(page.locator(".card").nth(4)).to_have_attribute("data-state", "skipped")
    press("Space")
    expect(page.locator("#neighbours .name").first).to_have_text(paths[5].split("/")[0])
    press("Escape")
    press("Enter")
    expect(count).to_have_text("23")
    accepted = {path: path.split("/")[0] for path in paths if path != paths[4]}
    assert read_labels(session) == expected | accepted

    wait_for_photos(page)
    press("u")
    expect(count).to_have_text("12")
    expect(page.locator(".card img").first).to_have_attribute("alt", paths[0])
    assert read_labels(session) == expected
    page.keyboard.type("/purple\n")
    expect(count).to_have_text("13")
    press_tab_until_focused(page, page.get_by_label("Rename purple"))
    page.keyboard.type("\nviolet\n")
    expect(page.locator(".card[data-state=confirmed] button:disabled")).to_have_text("violet✓")
    assert read_labels(session) == expected | {paths[0]: "violet"}

    press_tab_until_focused(page, page.get_by_role("button", name="Save model"))
    press("Enter")
    expect(page.locator("#save-message")).to_contain_text("from 13 labelled")
    assert manipt.load(tmp_path / "photos-run").classnames == sorted([*CLASS_NAMES, "violet"])


def test_labelling_by_mouse(page, labelling):
    session, url = labelling
    with session.edit() as store:
        store.add_classes(CLASS_NAMES)
    page.goto(url)
    paths = wait_for_photos(page)
    cards, count = page.locator(".card"), page.locator("#labelled-count")

    cards.nth(3).get_by_title("Label as blue").click()
    expect(count).to_have_text("1")
    cards.nth(7).locator("img").click()
    page.locator("#classes .assign").first.click()
    expect(count).to_have_text("2")
    assert read_labels(session) == {paths[3]: "blue", paths[7]: "red"}

    with session.edit() as store:  # as from another tab
        store.add_classes(["green"])
        store.set_labels({paths[0]: "green"})
    page.get_by_role("button", name="Accept page").dblclick()
    expect(count).to_have_text("12")
    assert read_labels(session)[paths[0]] == "green"
    page.get_by_label("Add classes").fill("Red")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("the class 'Red' already exists")
    page.get_by_role("button", name="Labelled").click()
    expect(page.locator(".card[data-state=confirmed]")).to_have_count(12)
    assert read_labels(session).keys() == set(paths)


def test_keeping_doubtful_labels_does_not_revert_another_tab(page, labelling):
    session, url = labelling
    labels = {path: path.split("/")[0] for path in session.photos.paths}
    with session.edit() as store:
        store.add_classes(CLASS_NAMES)
        store.set_labels(labels | {"red/0.png": "blue", "blue/0.png": "red"})
    wait_for_refit(session)
    page.goto(url)
    page.get_by_role("button", name="Doubtful").click()
    expect(page.locator(".card")).to_have_count(2)
    images = page.locator(".card img")
    wait_until(lambda: images.evaluate_all("images => images.every(i => i.complete)"))
    with session.edit() as store:
        store.set_labels({"red/0.png": "red"})
    page.get_by_role("button", name="Keep labels").click()
    expect(page.locator(".card")).to_have_count(0)
    assert read_labels(session) == labels | {"blue/0.png": "red"}


def test_another_origin_can_neither_read_nor_change_anything(page, labelling, server):
    session, url = labelling
    directory, other_url = server
    (directory / "index.html").write_text(f"<a href='{url}/'>link</a>")
    with session.edit() as store:
        store.add_classes(CLASS_NAMES)
    page.goto(other_url)
    outcomes = page.evaluate(
        """async ([url, id]) => {
            const image = Object.assign(new Image(), { src: `${url}/api/photos/${id}/image` });
            const results = await Promise.allSettled([
                image.decode(),
                fetch(`${url}/api/overview`),
                fetch(`${url}/api/undo`, { method: "POST", mode: "no-cors" }),
            ]);
            return results.map((result) => result.status);
        }""",
        [url, session.photos.ids[0]],
    )

    assert outcomes == ["rejected"] * 3
    assert session.store.state.classes == tuple(CLASS_NAMES)
    page.get_by_role("link").click()
    wait_for_photos(page)


def test_the_pages_of_serve_use_only_their_server(page, tmp_path, tiny_model):
    photos = write_photos(tmp_path / "photos", CLASS_NAMES, count=1)
    model = manipt.zero_shot(CLASS_NAMES, str(tiny_model[0]))
    (expected,) = model.predict(photos / "red/0.png", top_k=3)
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url.removeprefix("blob:")))
    with serve_app(create_predict_app(model, 10**6)) as url:
        page.goto(url)
        expect(page.locator("#classes")).to_contain_text("red")
        page.locator("#file").set_input_files(photos / "red/0.png")
        expect(page.locator("#predictions span")).to_have_text([p.label for p in expected])
        page.locator("#file").set_input_files({"name": "a.png", "mimeType": "", "buffer": b"text"})
        expect(page.get_by_role("alert")).to_have_text(re.compile("not an image"))
        page.get_by_role("link", name="API").click()
        expect(page.get_by_role("heading", name="POST /predict")).to_be_visible()
    assert all(requested_url.startswith(url) for requested_url in requested_urls)
