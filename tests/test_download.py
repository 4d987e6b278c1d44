"""`manipt data`, against a local server with small archives in the real formats."""

import hashlib
import io
import re
import shutil
import tarfile
import warnings
from contextlib import suppress
from dataclasses import replace
from http.server import SimpleHTTPRequestHandler

import numpy as np
import pytest
import scipy.io
import torchvision

from manipt.cli import main
from manipt.data import DATASETS, archives, checksums, descriptions, download
from manipt.data.sources import PROMPTKD, Source

from .layouts import LAYOUTS, VARIANTS, write_kaggle_imagenet
from .support import read_run_results

# The parent directory of the images in each archive, if it is not the root.
ARCHIVE_PARENTS = {
    "dtd-r1.0.1.tar.gz": "dtd",
    "food-101.tar.gz": "food-101",
    "fgvc-aircraft-2013b.tar.gz": "fgvc-aircraft-2013b/data",
}
DOWNLOADABLE = sorted({*LAYOUTS, *VARIANTS, "FGVCAircraft"})


def compute_md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def create_archive(directory, archive):
    # ImageNetV2's archive is an uncompressed tar under a .tar.gz name.
    compressed = archive.name.endswith("gz") and "imagenetv2" not in archive.name
    archive_format = "zip" if archive.suffix == ".zip" else "gztar" if compressed else "tar"
    shutil.move(shutil.make_archive(f"{directory}-packed", archive_format, directory), archive)
    shutil.rmtree(directory)


def copy_path(original, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    (shutil.copytree if original.is_dir() else shutil.copy)(original, destination)


@pytest.fixture
def serve_benchmark(all_benchmarks, server, tmp_path, monkeypatch):
    """A function that serves a benchmark's files, and returns a data root without them.

    The URL paths are `<rank>/<file>`, where rank 0 is a target's first source.
    """
    server_root, url = server
    data_root = tmp_path / "data_root"
    staging_directory = tmp_path / "staging"
    shutil.copytree(all_benchmarks / "descriptions", data_root / "descriptions")

    def write_archive(file, sources):
        first = sources[0]
        if first.url.startswith(PROMPTKD):
            directory = first.target.partition("/")[0]
            copy_path(all_benchmarks / directory, staging_directory / directory)
        else:
            for source in sources:
                parent = staging_directory / ARCHIVE_PARENTS.get(source.file, "")
                copy_path(all_benchmarks / source.target, parent / source.member)
            if first.file == "caltech-101.zip":
                inner = tmp_path / "inner.tar.gz"
                create_archive(staging_directory, inner)
                copy_path(inner, staging_directory / f"caltech-101/{first.member}.tar.gz")
        create_archive(staging_directory, file)

    def serve_source(source, sources):
        rank = [other for other in sources if other.target == source.target].index(source)
        file = server_root / str(rank) / source.file
        file.parent.mkdir(exist_ok=True)
        if not source.member:
            copy_path(all_benchmarks / source.target, file)
        elif not file.exists():
            write_archive(
                file, [s for s in sources if (s.file, s.url) == (source.file, source.url)]
            )
        algorithm = source.checksum.partition(":")[0]
        return replace(
            source,
            url=source.url and f"{url}/{rank}/{source.file}",
            checksum=algorithm and f"{algorithm}:{checksums.ALGORITHMS[algorithm](file)}",
        )

    def serve_sources(name):
        benchmark = DATASETS[name]
        read = replace(benchmark.read, official="") if name in LAYOUTS else benchmark.read
        sources = tuple(serve_source(source, benchmark.sources) for source in benchmark.sources)
        local = replace(benchmark, read=read, sources=sources, counts=None)
        monkeypatch.setitem(DATASETS._entries, name, local)
        # The test variants have arguments classes than the test ImageNet.
        if name in VARIANTS:
            names = f"{VARIANTS[name].partition('/')[0]}/classnames.txt"
            copy_path(all_benchmarks / names, data_root / names)
        return data_root

    return serve_sources


@pytest.fixture
def requested_paths(monkeypatch):
    """The paths of the GET requests that the server has received."""
    paths = []

    def log_request(handler, *_):
        if handler.command == "GET":
            paths.append(handler.path)

    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_request", log_request)
    return paths


def run_data_command(action, name, root, *arguments):
    main(["data", action, name, "--root", str(root), *map(str, arguments)])


@pytest.mark.parametrize("name", DOWNLOADABLE)
def test_every_file_has_a_pinned_source_with_a_checksum_first(name):
    sources = DATASETS[name].sources
    for target in {source.target for source in sources}:
        first, *others = (source for source in sources if source.target == target)
        assert others
        assert re.fullmatch(r"md5:[\da-f]{32}|git:[\da-f]{40}|sha256:[\da-f]{64}", first.checksum)
        assert first.url.startswith("http")
        assert "drive.google" not in first.url
        if "huggingface" in first.url or "github" in first.url:
            assert re.search(r"/[\da-f]{40}/", first.url)


@pytest.mark.parametrize("rank", range(2))
@pytest.mark.parametrize("name", DOWNLOADABLE)
def test_each_source_is_installed_in_coop_layout(
    serve_benchmark, server, all_benchmarks, requested_paths, name, rank, capsys
):
    data_root = serve_benchmark(name)
    local_files = []
    if rank:
        shutil.rmtree(server[0] / "0")
        local_files = [server[0] / "1" / s.file for s in DATASETS[name].sources if not s.url]
    run_data_command(
        "download", name, data_root, *(["--archive", *local_files] if local_files else [])
    )
    assert ": ok, " in capsys.readouterr().out
    assert DATASETS[name].read(data_root).test == DATASETS[name].read(all_benchmarks).test
    assert len(requested_paths) == len(set(requested_paths))  # no archive twice
    assert all(path.exists() for path in local_files)
    assert not [
        path
        for path in (data_root / ".downloads").rglob("*")
        if path.is_file() and path.stat().st_size
    ]


@pytest.mark.parametrize("use_local_file", [False, True])
def test_trees_are_downloaded_and_checked_only_with_the_flag(
    serve_benchmark, server, requested_paths, monkeypatch, capsys, use_local_file
):
    server_root, url = server
    data_root = serve_benchmark("EuroSAT")
    tree = data_root / "descriptions/eurosat_tree.json"
    (server_root / "EuroSAT").mkdir()
    local_file = server_root / tree.name
    copy_path(tree, local_file)
    tree.rename(server_root / "EuroSAT/descriptions_bag.json")
    pinned = "EuroSAT", checksums.ALGORITHMS["git"](local_file)
    monkeypatch.setitem(descriptions.TREE_BLOBS, tree.name, pinned)
    monkeypatch.setattr(descriptions, "TREE_BASE_URL", f"{url}/")

    run_data_command("download", "eurosat", data_root)
    assert not tree.exists()
    with pytest.raises(SystemExit, match="manipt data download --trees"):
        run_data_command("check", "eurosat", data_root, "--trees")

    requested_paths.clear()
    run_data_command(
        "download",
        "eurosat",
        data_root,
        "--trees",
        *(["--archive", local_file] if use_local_file else []),
    )
    assert capsys.readouterr().out.count(": ok, ") == 2
    assert tree.read_bytes() == local_file.read_bytes()
    assert bool(requested_paths) != use_local_file


@pytest.mark.parametrize(
    ("name", "file"), [("StanfordCars", "0/stanford_cars.zip"), ("Caltech101", "1/caltech-101.zip")]
)
def test_local_archive_is_installed_without_requests(
    serve_benchmark, server, requested_paths, name, file
):
    data_root = serve_benchmark(name)
    run_data_command("download", name, data_root, "--archive", server[0] / file)
    assert len(DATASETS[name].read(data_root).train) == 36
    assert not requested_paths


def test_invalid_local_archive_is_reported_and_kept(
    serve_benchmark, requested_paths, tmp_path, assert_cli_error
):
    data_root = serve_benchmark("SUN397")
    archive = tmp_path / "sun397.zip"
    archive.write_text("something else")
    assert_cli_error(
        lambda: run_data_command("download", "sun397", data_root, "--archive", archive),
        str(archive),
        "checksum",
    )
    assert (archive.read_text(), requested_paths) == ("something else", [])


@pytest.mark.parametrize("system_file", [".DS_Store", "Thumbs.db", "cars_train/.gitkeep"])
def test_hidden_files_in_the_target_are_preserved(serve_benchmark, all_benchmarks, system_file):
    data_root = serve_benchmark("StanfordCars")
    benchmark = DATASETS["StanfordCars"]
    for path in (benchmark.read.file, "stanford_cars/cars_test"):
        copy_path(all_benchmarks / path, data_root / path)
    hidden = data_root / "stanford_cars/cars_train" / system_file
    hidden.parent.mkdir(parents=True)
    hidden.write_text("user data")
    splits = download.read_or_download(benchmark, data_root)
    assert all((splits.images / item.path).is_file() for item in splits.train)
    assert hidden.read_text() == "user data"


def test_symlinked_target_is_installed_and_dangling_symlink_is_reported(
    serve_benchmark, tmp_path, assert_cli_error
):
    data_root = serve_benchmark("EuroSAT")
    link_target = tmp_path / "link_target"
    (data_root / "eurosat").mkdir()
    (data_root / "eurosat/2750").symlink_to(link_target)
    assert_cli_error(
        lambda: run_data_command("download", "eurosat", data_root), f"links to {link_target}"
    )
    link_target.mkdir()
    run_data_command("download", "eurosat", data_root)
    assert (link_target / "c0/0.jpg").is_file()


def test_missing_split_lists_are_downloaded(serve_benchmark, all_benchmarks):
    data_root = serve_benchmark("FGVCAircraft")
    copy_path(all_benchmarks / "fgvc_aircraft/images", data_root / "fgvc_aircraft/images")
    user_file = data_root / "fgvc_aircraft/images/notes.txt"
    user_file.write_text("user data")
    run_data_command("download", "fgvc_aircraft", data_root)
    assert len(DATASETS["FGVCAircraft"].read(data_root).test) == 12
    assert user_file.read_text() == "user data"


def test_training_downloads_missing_files(serve_benchmark, train):
    data_root = serve_benchmark("DescribableTextures")
    run = train(
        flags=["--root", data_root], settings={"DATASET.NAME": "dtd", "DATASET.DOWNLOAD": None}
    )
    assert read_run_results(run)["total"] == 9


def test_imagenet_error_lists_the_required_archives(tmp_path, assert_cli_error, offline_imagenet):
    assert_cli_error(
        lambda: run_data_command("download", "imagenet", tmp_path),
        "registration",
        f"ILSVRC2012_img_train.tar in {tmp_path}/archives",
    )


@pytest.fixture
def offline_imagenet(monkeypatch):
    """ImageNet without its size check and without any source that has a URL."""
    benchmark = DATASETS["ImageNet"]
    sources = tuple(replace(s, checksum="") for s in benchmark.sources if not s.url)
    local = replace(benchmark, sources=sources, counts=None)
    monkeypatch.setitem(DATASETS._entries, "ImageNet", local)


@pytest.fixture
def devkit(all_benchmarks, tmp_path, monkeypatch, offline_imagenet):
    """A devkit, in a permuted class order, that labels image n (2, 0, 3, 1)[(n - 1) % 4]."""
    copy_path(all_benchmarks / "descriptions", tmp_path / "descriptions")
    devkit_directory = tmp_path / "staging/ILSVRC2012_devkit_t12/data"
    devkit_directory.mkdir(parents=True)
    fields = [(name, "O") for name in ("id", "wnid", "words", "gloss", "children")]
    rows = [(i, f"n{label:08}", "thing", "", 0) for i, label in enumerate((2, 0, 3, 1), 1)]
    scipy.io.savemat(devkit_directory / "meta.mat", {"synsets": np.array(rows, dtype=fields)})
    (devkit_directory / "ILSVRC2012_validation_ground_truth.txt").write_text("1\n2\n3\n4\n" * 2)
    path = tmp_path / "local/ILSVRC2012_devkit_t12.tar.gz"
    path.parent.mkdir()
    create_archive(tmp_path / "staging", path)
    monkeypatch.setitem(
        torchvision.datasets.imagenet.ARCHIVE_META, "devkit", (path.name, compute_md5(path))
    )
    return path


@pytest.mark.parametrize("pass_devkit", [True, False], ids=["explicit", "sibling"])
def test_official_imagenet_archives_are_extracted_into_class_directories(
    all_benchmarks, tmp_path, devkit, pass_devkit
):
    staging_directory = tmp_path / "staging"
    images = all_benchmarks / "imagenet/images"
    for number in range(1, 9):
        copy_path(
            images / "val/n00000000/0.JPEG", staging_directory / f"ILSVRC2012_val_{number:08}.JPEG"
        )
    val = devkit.with_name("ILSVRC2012_img_val.tar")
    create_archive(staging_directory, val)
    for directory in (images / "train").iterdir():
        shutil.make_archive(staging_directory / directory.name, "tar", directory)
    train = devkit.with_name("ILSVRC2012_img_train.tar")
    create_archive(staging_directory, train)
    copy_path(all_benchmarks / "imagenet/classnames.txt", tmp_path / "imagenet/classnames.txt")

    run_data_command(
        "download",
        "imagenet",
        tmp_path,
        "--archive",
        val,
        train,
        *([devkit] if pass_devkit else []),
    )
    splits = DATASETS["ImageNet"].read(tmp_path)
    assert splits.train == DATASETS["ImageNet"].read(all_benchmarks).train
    assert splits.test[0] == ("val/n00000000/ILSVRC2012_val_00000002.JPEG", 0)


def test_kaggle_imagenet_needs_no_archive_and_accepts_devkit_labels(tmp_path, devkit, capsys):
    write_kaggle_imagenet(tmp_path)
    run_data_command("download", "imagenet", tmp_path)
    assert "24 train and 8 test" in capsys.readouterr().out
    (tmp_path / "imagenet/LOC_val_solution.csv").unlink()
    run_data_command("download", "imagenet", tmp_path, "--archive", devkit)
    assert DATASETS["ImageNet"].read(tmp_path).test[0] == ("val/ILSVRC2012_val_00000002.JPEG", 0)


def test_failed_download_installs_nothing_and_a_retry_succeeds(
    serve_benchmark, server, assert_cli_error, monkeypatch
):
    data_root = serve_benchmark("EuroSAT")
    archive = server[0] / "0/EuroSAT.zip"
    (server[0] / "1/eurosat.zip").unlink()
    valid_content = archive.read_bytes()
    for content, expected_message in (
        (valid_content[:-50], "checksum"),
        (b"<!DOCTYPE html>Quota exceeded", "web page"),
    ):
        archive.write_bytes(content)
        assert_cli_error(
            lambda: run_data_command("download", "eurosat", data_root), expected_message
        )
    archive.unlink()
    assert_cli_error(
        lambda: run_data_command("download", "eurosat", data_root), "404", "archives/EuroSAT.zip"
    )
    archive.write_bytes(valid_content)

    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(download, "find_member", raise_interrupt)
        run_data_command("download", "eurosat", data_root)
    assert not (data_root / "eurosat").exists()
    run_data_command("download", "eurosat", data_root)
    assert len(DATASETS["EuroSAT"].read(data_root).test) == 18


@pytest.fixture
def download_with_drops(server, tmp_path, monkeypatch):
    """A function that downloads from a flaky server, and returns each request's start offset."""
    content = bytes(range(256)) * 2**14
    offsets = []

    def download_file(drop_count, supports_range, unavailable=False):
        def respond(handler):
            start = int(handler.headers.get("Range", "bytes=0-")[6:-1]) if supports_range else 0
            if start and unavailable:
                handler.send_error(503)
                return
            offsets.append(start)
            handler.send_response(206 if start else 200)
            if start:
                handler.send_header(
                    "Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}"
                )
            handler.send_header("Content-Length", str(len(content) - start))
            handler.end_headers()
            with suppress(ConnectionError):  # The client disconnects if Range is ignored.
                handler.wfile.write(
                    content[start : start + 2**20 if len(offsets) <= drop_count else None]
                )

        monkeypatch.setattr(SimpleHTTPRequestHandler, "do_GET", respond)
        checksum = f"sha256:{hashlib.sha256(content).hexdigest()}"
        source = Source("file", "file", f"{server[1]}/file", checksum)
        download.Installer("test", [source], tmp_path).install_missing()
        assert (tmp_path / "file").read_bytes() == content
        return offsets

    return download_file


def test_a_dropped_connection_is_resumed(download_with_drops):
    assert download_with_drops(drop_count=2, supports_range=True) == [0, 2**20, 2**21]


def test_download_restarts_without_range_support(download_with_drops):
    assert download_with_drops(drop_count=1, supports_range=False) == [0, 0, 0, 0]


def test_status_503_keeps_the_partial_download(download_with_drops):
    with pytest.raises(download.ManiptError, match="status 503"):
        download_with_drops(drop_count=1, supports_range=True, unavailable=True)
    assert download_with_drops(drop_count=1, supports_range=True)[-1] == 2**20


def test_size_is_reported_before_the_transfer(server, tmp_path, monkeypatch):
    (server[0] / "large").write_bytes(bytes(2_500_000))
    events = []
    monkeypatch.setattr(download, "LARGE_DOWNLOAD_BYTES", 2_000_000)
    monkeypatch.setattr(
        SimpleHTTPRequestHandler, "log_request", lambda handler, *_: events.append(handler.command)
    )
    source = Source("large", "large", f"{server[1]}/large")
    with warnings.catch_warnings(action="always", category=download.ManiptWarning):
        warnings.showwarning = lambda message, *_: events.append(str(message))
        download.Installer("test", [source], tmp_path).install_missing()
    assert events == ["HEAD", f"Downloading {source.url} (2.50MB) into {tmp_path}", "GET"]


def test_persistent_connection_failure_is_reported_and_installs_nothing(
    download_with_drops, tmp_path
):
    with pytest.raises(download.ManiptError, match="connection keeps dropping"):
        download_with_drops(drop_count=99, supports_range=False)
    assert not (tmp_path / "file").exists()


@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz"])
def test_corrupt_archive_is_reported(tmp_path, name):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/numbers").write_text(str(list(range(9999))))
    archive = tmp_path / name
    create_archive(tmp_path / "in", archive)
    content = archive.read_bytes()
    archive.write_bytes(content[:9000] + bytes(range(200)) + content[9200:])
    with pytest.raises(download.ManiptError, match=f"cannot unpack {name}"):
        archives.extract_archive(archive, tmp_path / "out")


def test_archive_cannot_write_outside_the_output_directory(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("../outside"), io.BytesIO())
    with pytest.raises(download.ManiptError, match="cannot unpack"):
        archives.extract_archive(tmp_path / "a.tar", tmp_path / "inside")
    assert not (tmp_path / "outside").exists()


def test_check_reports_count_mismatches_and_missing_images(root, assert_cli_error, capsys):
    assert_cli_error(
        lambda: run_data_command("check", "eurosat", root),
        "6 classes",
        "instead of 10 classes, 13,500 train",
    )
    (root / "eurosat/2750/c0/0.jpg").unlink()
    assert_cli_error(lambda: run_data_command("check", "all", root), "not ready")
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 15
    assert any(line.startswith("eurosat: 1 of 66 images are missing") for line in lines)


def test_check_never_advises_deleting_a_custom_split(root, monkeypatch):
    split = root / "eurosat/split_zhou_EuroSAT.json"
    for counts in (DATASETS["EuroSAT"].counts, None):
        monkeypatch.setitem(
            DATASETS._entries, "EuroSAT", replace(DATASETS["EuroSAT"], counts=counts)
        )
        with pytest.raises(SystemExit, match=f"{split} is not CoOp's split") as error_info:
            run_data_command("check", "eurosat", root)
        assert "delete" not in error_info.value.code
