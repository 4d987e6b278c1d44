"""An evaluation inherits the settings and inputs of its training run."""

import json
import shutil

import pytest
import yaml

from manipt.cli import main
from manipt.config.load import get_config_path, read_yaml, unflatten_config
from manipt.method import METHODS
from manipt.runs import settings
from manipt.runs.inheritance import configure_test
from manipt.workflows.report.protocols import build_tables
from manipt.workflows.reproduce.jobs import Job

from .support import TINY_CLASS_NAMES, create_descriptions, read_run_results, write_split_dataset


@pytest.fixture
def run_stage(tiny_model, root, tmp_path):
    """Run a stage as the scripts do. Only the training stage receives the backbone."""

    def run(name, trainer, *pairs, recipe="", seed=1):
        training_settings = "MODEL.BACKBONE.NAME", tiny_model[0], "OPTIM.MAX_EPOCH", 1
        extra = tuple(map(str, (*(training_settings if name == "train" else ()), *pairs)))
        output = tmp_path / "output"
        job = Job(f"base2new_{name}", trainer, "eurosat", seed, output, 2, recipe, extra)
        main(job.build_arguments(root))
        return job.directory

    return run


def get_report_rows(tmp_path):
    (table,) = build_tables(tmp_path / "output")
    return [row for row in table.rows if row.dataset == "eurosat" and not row.paper]


def run_eval_only(run, output, *arguments):
    main(
        [
            *map(
                str,
                ["train", "--eval-only", "--model-dir", run, "--output-dir", output, *arguments],
            )
        ]
    )
    return output


@pytest.mark.parametrize(
    ("trainer", "changed"),
    [
        ("ZeroshotCLIP", {"TRAINER.ZEROSHOT.TEXT": "ensemble", "TEST.SPLIT": "val"}),
        ("CoOp", {"INPUT.INTERPOLATION": "nearest", "TEST.SPLIT": "val"}),
        ("ManiPT", {"TRAINER.MANIPT.N_CTX": 2, "DATASET.TEMPLATE": "a {} wall."}),
    ],
)
def test_test_stage_inherits_settings_and_shares_a_report_row(
    run_stage, tiny_model, tmp_path, trainer, changed
):
    run_stage("train", trainer, *(argument for pair in changed.items() for argument in pair))
    test_run = run_stage("test", trainer)
    config = read_yaml(test_run / "config.yaml")
    assert config.items() >= {**changed, "MODEL.BACKBONE.NAME": str(tiny_model[0])}.items()
    assert [row["name"] for row in read_run_results(test_run)["per_class"]] == TINY_CLASS_NAMES[3:]
    assert read_run_results(test_run)["total"] == (6 if "TEST.SPLIT" in changed else 9)
    (row,) = get_report_rows(tmp_path)
    assert set(row.cells) == {"Base", "New", "HM"}
    job = Job("base2new_test", trainer, "eurosat", 1, tmp_path / "output", 2)
    assert job.is_finished({})


def test_a_zero_shot_test_with_another_text_gets_no_harmonic_mean(run_stage, tmp_path):
    run_stage("train", "ZeroshotCLIP", "TRAINER.ZEROSHOT.TEXT", "ensemble")
    run_stage("test", "ZeroshotCLIP", "TRAINER.ZEROSHOT.TEXT", "template")
    base, new = get_report_rows(tmp_path)
    assert (set(base.cells), set(new.cells)) == ({"Base"}, {"New"})
    assert "tested with TRAINER.ZEROSHOT.TEXT template" in new.changes


def test_eval_only_requires_only_the_run(train, root, tmp_path):
    run = train("CoOp", settings={"INPUT.INTERPOLATION": "nearest"})
    recipe = get_config_path("trainers", "CoOp", "vit_b16_ctxv1.yaml")
    (tmp_path / "copied").mkdir()
    prompts_copy = shutil.copy(run / "prompts.safetensors", tmp_path / "copied/user.safetensors")
    for test_run in (
        run_eval_only(run, tmp_path / "bare"),
        run_eval_only(run, tmp_path / "recipe", "--config-file", recipe),
        run_eval_only(prompts_copy, tmp_path / "file", "--root", root),
    ):
        assert read_yaml(test_run / "config.yaml")["INPUT.INTERPOLATION"] == "nearest"
        assert read_run_results(test_run)["per_class"] == read_run_results(run)["per_class"]


def test_other_dataset_uses_its_default_texts_and_all_classes(train, root, tmp_path):
    write_split_dataset(root, "DescribableTextures")
    run = train(settings={"DATASET.TEMPLATE": "a {} field."})
    test_run = run_eval_only(run, tmp_path / "dtd", "DATASET.NAME", "dtd")
    assert read_yaml(test_run / "config.yaml")["DATASET.TEMPLATE"] == ""
    assert len(read_run_results(test_run)["per_class"]) == len(TINY_CLASS_NAMES)


def test_benchmark_does_not_inherit_the_root_of_a_custom_dataset(train, root, tmp_path):
    overrides = {"DATASET.NAME": "Own", "DATASET.SUBSAMPLE_CLASSES": "all"}
    run = train("CoOp", settings=overrides | {"DATASET.ROOT": root / "eurosat/2750"})
    assert str(root / "eurosat/2750") == configure_test({}, run).DATASET.ROOT
    assert configure_test({"DATASET.NAME": "dtd"}, run).DATASET.ROOT == "data"


def test_a_repeated_test_keeps_the_seed_that_it_recorded(train, tmp_path, capsys):
    run = train("CoOp")
    run_eval_only(run, tmp_path / "tested", "--seed", 77)
    run_eval_only(run, tmp_path / "tested")
    assert "already finished" in capsys.readouterr().out


def test_relative_paths_resolve_from_another_working_directory(run_stage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "d.json").write_text(json.dumps(create_descriptions(TINY_CLASS_NAMES)))
    run_stage("train", "ManiPT", "DATASET.DESCRIPTIONS", "d.json")
    monkeypatch.chdir(tmp_path / "output")
    run_stage("test", "ManiPT")
    assert "HM" in get_report_rows(tmp_path)[0].cells


@pytest.mark.parametrize("edited", ["red", "cyan"], ids=["base", "new"])
@pytest.mark.parametrize("is_explicit", [True, False])
@pytest.mark.parametrize("trainer", ["ManiPT", "ZeroshotCLIP"])
def test_edited_descriptions_are_rejected(
    run_stage, root, tmp_path, assert_cli_error, trainer, is_explicit, edited
):
    file = tmp_path / "d.json" if is_explicit else root / "descriptions/eurosat_prompt.json"
    file.write_text(json.dumps(create_descriptions(TINY_CLASS_NAMES)))
    pairs = ["DATASET.DESCRIPTIONS", file] if is_explicit else []
    if trainer == "ZeroshotCLIP":
        pairs += ["TRAINER.ZEROSHOT.TEXT", "descriptions"]
    run_stage("train", trainer, *pairs)
    file.write_text(
        json.dumps(create_descriptions(TINY_CLASS_NAMES) | {edited: ["Something else."]})
    )
    assert_cli_error(lambda: run_stage("test", trainer, *pairs), str(file), "have changed")
    assert_cli_error(lambda: run_stage("test", trainer), str(file), "have changed")
    file.write_text(
        json.dumps(create_descriptions(TINY_CLASS_NAMES), indent=4)
    )  # the layout does not matter
    assert read_run_results(run_stage("test", trainer))["total"] == 9


def test_run_without_a_file_digest_is_validated_by_its_class_texts(
    run_stage, root, assert_cli_error
):
    inputs = run_stage("train", "ManiPT") / "inputs.json"
    recorded = json.loads(inputs.read_text())
    del recorded["descriptions_file"]
    inputs.write_text(json.dumps(recorded))
    edited = create_descriptions(TINY_CLASS_NAMES) | {"red": ["Something else."]}
    (root / "descriptions/eurosat_prompt.json").write_text(json.dumps(edited))
    assert_cli_error(lambda: run_stage("test", "ManiPT"), "have changed")


def test_explicit_other_descriptions_get_a_separate_row(run_stage, tmp_path):
    (other := tmp_path / "other.json").write_text(
        json.dumps({name: ["A."] for name in TINY_CLASS_NAMES})
    )
    run_stage("train", "ManiPT")
    run_stage("test", "ManiPT", "DATASET.DESCRIPTIONS", other)
    assert [set(row.cells) for row in get_report_rows(tmp_path)] == [{"Base"}, {"New"}]


def test_run_of_a_removed_recipe_is_evaluated_and_reported(
    run_stage, tmp_path, monkeypatch, assert_cli_error
):
    configs = shutil.copytree(get_config_path(), tmp_path / "configs")
    monkeypatch.setattr(settings, "get_config_path", configs.joinpath)
    (removed_recipe := configs / "trainers/SparseKgCoOp/old_w0.5.yaml").write_text(
        "{OPTIM: {NAME: sgd}, TRAINER: {SPARSE_KGCOOP: {ALPHA: 3.5, KEEP: 0.3}}}"
    )
    run = run_stage("train", "SparseKgCoOp", recipe=removed_recipe.stem)
    removed_recipe.unlink()
    # The run predates a key, which the present recipe sets.
    stored = read_yaml(run / "config.yaml")
    del stored["INPUT.INTERPOLATION"]
    (run / "config.yaml").write_text(yaml.safe_dump(unflatten_config(stored)))
    current_recipe = removed_recipe.with_stem(METHODS["SparseKgCoOp"].select_recipe("EuroSAT"))
    current_recipe.write_text(
        current_recipe.read_text().replace("INPUT:", "INPUT:\n  INTERPOLATION: nearest")
    )

    assert_cli_error(lambda: run_stage("test", "SparseKgCoOp"), "CFG=old_w0.5")
    assert_cli_error(lambda: run_stage("test", "SparseKgCoOp", seed=2), "run base2new_train first")
    config = read_yaml(
        run_stage("test", "SparseKgCoOp", recipe=removed_recipe.stem) / "config.yaml"
    )
    assert (config["TRAINER.SPARSE_KGCOOP.KEEP"], config["INPUT.INTERPOLATION"]) == (0.3, "bicubic")
    assert run_stage("train", "SparseKgCoOp", recipe=removed_recipe.stem) == run
    (row,) = get_report_rows(tmp_path)
    assert "HM" in row.cells
    assert set(row.changes) >= {
        *("recipe old_w0.5", "INPUT.INTERPOLATION bicubic"),
        *("TRAINER.SPARSE_KGCOOP.ALPHA 3.5", "TRAINER.SPARSE_KGCOOP.KEEP 0.3"),
    }
