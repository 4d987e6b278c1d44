"""How the runs of an output tree become rows."""

import shutil

import pytest

from manipt.cli import main
from manipt.config.load import get_config_path
from manipt.workflows.report.protocols import build_tables
from manipt.workflows.report.tables import AVERAGE, Cell
from manipt.workflows.reproduce.jobs import Job
from manipt.workflows.reproduce.stages import DATASETS

from .report_support import LAMBDA, parse_csv, write_base2new, write_run


def write_manipt_run(root, stage, dataset, seed, accuracy, fingerprints=None, **settings):
    results = {"accuracy": accuracy} if accuracy else None
    return write_run(Job(stage, "ManiPT", dataset, seed, root), results, settings, fingerprints)


def get_local_rows(output):
    (table,) = build_tables(output)
    return {(row.dataset, row.changes): row for row in table.rows if not row.paper}


def test_mean_deviation_and_harmonic_mean_of_means(tmp_path):
    for index, dataset in enumerate(DATASETS):
        for seed, base, new in ((1, 80, 30), (2, 90, 60), (3, 70, 30)):
            write_manipt_run(tmp_path, "base2new_train", dataset, seed, base + index)
            write_manipt_run(tmp_path, "base2new_test", dataset, seed, new)
    rows = get_local_rows(tmp_path)
    first, mean = rows["imagenet", ()], rows[AVERAGE, ()]
    assert first.cells["Base"] == Cell(80, {1: 80, 2: 90, 3: 70})
    assert first.cells["Base"].deviation == pytest.approx((200 / 3) ** 0.5)
    assert first.cells["HM"].mean == pytest.approx(2 * 80 * 40 / 120)
    assert mean.cells["HM"].mean == pytest.approx(2 * 85 * 40 / 125)
    assert not first.notes + mean.notes


def test_missing_seeds_are_noted_and_changed_recipes_get_own_rows(tmp_path):
    write_manipt_run(tmp_path, "base2new_train", "dtd", 1, 80)
    write_manipt_run(tmp_path, "base2new_test", "dtd", 1, 60)
    write_manipt_run(tmp_path, "base2new_train", "dtd", 2, None)
    write_manipt_run(tmp_path, "base2new_train", "dtd", 3, 10, **{"OPTIM.MAX_EPOCH": 2})
    write_manipt_run(tmp_path, "base2new_test", "dtd", 3, 20)
    rows = get_local_rows(tmp_path)
    assert rows["dtd", ()].cells["New"] == Cell(60, {1: 60})
    assert rows["dtd", ()].notes == ["no seed 2, 3 for Base, New"]
    assert rows["dtd", ("OPTIM.MAX_EPOCH 2",)].cells["New"].mean == 20
    assert rows[AVERAGE, ()].cells == {}
    assert "no average without imagenet" in rows[AVERAGE, ()].notes[0]


def test_other_inputs_test_settings_and_prompts_count_as_changes(tmp_path):
    write_manipt_run(tmp_path, "base2new_train", "dtd", 1, 80, {"class_texts": "a"})
    write_manipt_run(tmp_path, "base2new_train", "dtd", 2, 70, {"class_texts": "b"})
    write_manipt_run(
        tmp_path, "base2new_train", "dtd", 3, 60, **{"DATASET.DESCRIPTIONS": "mine.json"}
    )
    write_manipt_run(
        tmp_path, "base2new_test", "dtd", 1, 50, **{"TEST.SPLIT": "val", "OPTIM.LR": 1}
    )
    write_manipt_run(tmp_path, "base2new_test", "dtd", 2, 40, {"prompts": "of an earlier training"})
    actual = {
        changes: [cell.mean for cell in row.cells.values()]
        for (dataset, changes), row in get_local_rows(tmp_path).items()
        if dataset == "dtd"
    }
    assert actual == {
        (): [80],
        ("other weights, descriptions or test images",): [70],
        ("DATASET.DESCRIPTIONS mine.json",): [60],
        ("TEST.SPLIT val",): [50],
        ("tested other prompts than the training run's",): [40],
    }
    assert Job("base2new_train", "ManiPT", "dtd", 1, tmp_path).is_finished({})
    assert not Job("base2new_train", "ManiPT", "dtd", 3, tmp_path).is_finished({})
    assert not Job("base2new_test", "ManiPT", "dtd", 2, tmp_path).is_finished({})


def get_means(output):
    return {
        changes: {column: cell.mean for column, cell in row.cells.items() if column != "HM"}
        for (dataset, changes), row in get_local_rows(output).items()
        if dataset == "dtd"
    }


def test_evaluation_with_other_settings_than_its_training_gets_own_row(tmp_path):
    nearest = {"INPUT.INTERPOLATION": "nearest"}
    write_manipt_run(tmp_path, "base2new_train", "dtd", 1, 80, **nearest)
    write_manipt_run(tmp_path, "base2new_test", "dtd", 1, 60)
    write_manipt_run(tmp_path, "base2new_train", "dtd", 2, 70)
    write_manipt_run(tmp_path, "base2new_test", "dtd", 2, 50, **nearest)
    assert get_means(tmp_path) == {
        ("INPUT.INTERPOLATION nearest",): {"Base": 80},
        ("INPUT.INTERPOLATION nearest", "tested with INPUT.INTERPOLATION bicubic"): {"New": 60},
        (): {"Base": 70},
        ("tested with INPUT.INTERPOLATION nearest",): {"New": 50},
    }


@pytest.mark.parametrize("name", ["weights", "activation_or_pixel_statistics", "class_texts"])
def test_base_and_new_of_other_inputs_share_no_row(tmp_path, name):
    write_manipt_run(tmp_path, "base2new_train", "dtd", 1, 80, {name: "a"})
    write_manipt_run(tmp_path, "base2new_train", "dtd", 2, 70, {name: "b"})
    write_manipt_run(tmp_path, "base2new_test", "dtd", 2, 50, {name: "b"})
    assert list(get_means(tmp_path).values()) == [{"Base": 80}, {"Base": 70, "New": 50}]


def test_no_average_is_taken_over_other_weights(tmp_path):
    for dataset in DATASETS:
        write_manipt_run(
            tmp_path, "base2new_train", dataset, 1, 80, {"weights": str(dataset == "dtd")}
        )
    assert not any(
        row.cells for (name, _), row in get_local_rows(tmp_path).items() if name == AVERAGE
    )


def test_other_backbone_or_split_in_the_recipe_counts_as_a_change(tmp_path, monkeypatch):
    configs = shutil.copytree(get_config_path(), tmp_path / "configs")
    monkeypatch.setattr("manipt.runs.settings.get_config_path", configs.joinpath)
    recipe = Job("base2new_train", "ManiPT", "dtd", 1, tmp_path).config_file
    recipe.write_text(recipe.read_text().replace("B/16", "B/32") + "TEST: {SPLIT: val}")
    write_manipt_run(tmp_path / "output", "base2new_train", "dtd", 1, 80)
    assert list(get_means(tmp_path / "output")) == [
        ("MODEL.BACKBONE.NAME ViT-B/32", "TEST.SPLIT val")
    ]


@pytest.mark.parametrize(
    ("file", "content"),
    [
        *(("results.json", text) for text in ("{}", "[]", "{", "null", '{"accuracy": "high"}')),
        *(("results.json", f'{{"accuracy": {value}}}') for value in ("NaN", -1)),
        *(("config.yaml", text) for text in ("", "a: [", "mine: true", None)),
        ("config.yaml", "{SEED: x, TRAINER: {NAME: ManiPT}, DATASET: {NAME: dtd}}"),
        *(("inputs.json", text) for text in ("[1]", '{"weights": {}}', None)),
    ],
)
def test_damaged_run_is_skipped(tmp_path, capsys, file, content):
    write_manipt_run(tmp_path, "base2new_train", "dtd", 1, 80)
    write_manipt_run(tmp_path, "base2new_train", "dtd", 2, 10)
    path = Job("base2new_train", "ManiPT", "dtd", 2, tmp_path).directory / file
    path.unlink() if content is None else path.write_text(content)
    main(["report", str(tmp_path), "--format", "markdown"])
    printed, (line,) = (text := capsys.readouterr()).out, text.err.splitlines()
    assert "80.00 (n=1)" in printed
    assert str(path.parent) in line
    assert file in line


@pytest.mark.parametrize(
    ("level", "name"),
    [(0, "seed1_backup"), (0, "seed2"), (2, "ManiPT_old"), (2, "CoOp"), (3, "shots_8"),
     (4, "dtd_old"), (4, "eurosat"), (4, "DescribableTextures")],
)  # fmt: skip
def test_copied_directory_is_skipped(tmp_path, capsys, level, name):
    write_manipt_run(tmp_path, "base2new_train", "dtd", 1, 80)
    run = Job("base2new_train", "ManiPT", "dtd", 1, tmp_path).directory
    (run / "drift.json").write_text("[]")
    original = [run, *run.parents][level]
    copy = shutil.copytree(original, original.with_name(name))
    main(["report", str(tmp_path), "--format", "markdown"])
    printed = capsys.readouterr()
    assert printed.out.count("(n=1)") == 1
    assert f"skipped: {copy}" in printed.err
    assert f"skipped: {run / 'drift.json'}" in printed.err


def test_versions_of_a_plugin_are_never_averaged(tmp_path, run_report_command):
    for dataset, seed, version in (("dtd", 1, "a"), ("dtd", 2, "b"), ("eurosat", 1, "b")):
        for stage in ("base2new_train", "base2new_test"):
            fingerprints = {"plugin_source": version * 64}
            write_manipt_run(tmp_path, stage, dataset, seed, 70 + seed, fingerprints)
    assert get_means(tmp_path) == {
        ("plug-in version aaaaaaaa",): {"Base": 71, "New": 71},
        ("plug-in version bbbbbbbb",): {"Base": 72, "New": 72},
    }
    assert "{1,2,3} & -- & -- & -- & " in run_report_command(
        "--format", "paper", "--methods", "ManiPT"
    )


def convert_to_plugin_runs(root, old_name, new_name):
    """Rename a method or data set in the tree to one whose plug-in is not installed."""
    for path in root.rglob("config.yaml"):
        text = path.read_text().replace(f"NAME: {old_name[0]}", f"NAME: {new_name}")
        path.write_text(text.replace("PLUGINS: ''", "PLUGINS: /elsewhere/mine.py"))
    for path in list(root.rglob(old_name[1])):
        path.rename(path.with_name(new_name))


@pytest.mark.parametrize("old_name", [("ManiPT", "ManiPT"), ("DescribableTextures", "dtd")])
def test_sweep_of_a_plugin_is_read_without_the_plugin(tmp_path, capsys, old_name):
    for seed in (1, 2):
        write_base2new(tmp_path, "ManiPT", seed, 80, 60, 70, **{LAMBDA: 4.0})
        write_base2new(tmp_path, "ManiPT", seed, 82, 62, 75, **{LAMBDA: 8.0})
    convert_to_plugin_runs(tmp_path, old_name, "Mine")
    main(["report", str(tmp_path), "--format", "csv", "--draw"])
    output = capsys.readouterr()
    rows = [r for r in parse_csv(output.out) if (r["source"], r["column"]) == ("ours", "New")]
    assert [(row[LAMBDA], row["mean"], row["seeds"]) for row in rows] == [
        ("4.0", "60.0", "2"),
        ("8.0", "62.0", "2"),
    ]
    assert "best by validation" in rows[1]["notes"]
    assert "--plugin mine.py" in rows[1]["notes"]
    assert "skipped" not in output.err


def test_seeds_with_other_settings_stay_apart_without_the_plugin(tmp_path):
    for seed, weight in ((1, 4), (2, 4), (3, 8)):
        for stage in ("base2new_train", "base2new_test"):
            write_manipt_run(tmp_path, stage, "dtd", seed, 70 + seed, **{LAMBDA: weight})
    convert_to_plugin_runs(tmp_path, ("ManiPT", "ManiPT"), "Mine")
    assert {changes[1:]: means for changes, means in get_means(tmp_path).items()} == {
        (f"{LAMBDA} 4.0",): {"Base": 71.5, "New": 71.5},
        (f"{LAMBDA} 8.0",): {"Base": 73, "New": 73},
    }


def test_control_characters_of_a_skipped_directory_are_escaped(tmp_path, capsys):
    run = write_base2new(tmp_path, "ManiPT", 1, 80, 60)
    shutil.copytree(run, run.with_name("seed1\x1b[2J"))
    main(["report", str(tmp_path)])
    assert r"seed1\x1b[2J" in capsys.readouterr().err
