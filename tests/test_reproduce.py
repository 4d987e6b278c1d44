"""Whole protocols, from the grid to the report."""

import os
import re

import pytest
import torch

from manipt.cli import main
from manipt.cli.reproduce import parse_seeds
from manipt.config.load import read_pairs
from manipt.workflows.report.protocols import build_tables
from manipt.workflows.reproduce import grid, launch
from manipt.workflows.reproduce.ablations import load_studies
from manipt.workflows.reproduce.jobs import Job
from manipt.workflows.reproduce.stages import DATASETS, TARGETS

from .report_support import LAMBDA, parse_csv
from .support import read_run_results, snapshot_directory, write_image


@pytest.fixture
def overrides(tiny_model):
    return (
        "MODEL.BACKBONE.NAME",
        str(tiny_model[0]),
        "OPTIM.MAX_EPOCH",
        "1",
        "DATASET.DOWNLOAD",
        "False",
    )


def run_in_process(protocol, root, output, extra, datasets=(), shots=(16,)):
    """The jobs that `manipt reproduce` would start, in this process."""
    for chain in grid.build_chains(protocol, ["ManiPT"], datasets, [1], shots, output, extra):
        for job in chain:
            main(job.build_arguments(root))


def test_every_protocol_runs_on_all_15_benchmarks(all_benchmarks, tmp_path, overrides, capsys):
    run_in_process("base2new", all_benchmarks, tmp_path, overrides)
    shallow = (*overrides, "TRAINER.MANIPT.PROMPT_DEPTH", "2")
    for protocol in ("xd", "dg"):  # Their recipe is deeper than the tiny model.
        run_in_process(protocol, all_benchmarks, tmp_path, shallow)
    run_in_process("fewshot", all_benchmarks, tmp_path, overrides, shots=[1])

    transfer = Job("xd_test", "ManiPT", "imagenet_r", 1, tmp_path).directory
    assert len(read_run_results(transfer)["per_class"]) == 200
    tables = {table.title: table for table in build_tables(tmp_path)}
    for title, datasets in {"base2new": DATASETS, "fewshot": DATASETS, **TARGETS}.items():
        reported = {row.dataset for row in tables[title].rows if row.cells and not row.paper}
        assert reported >= set(datasets)
    capsys.readouterr()
    main(["report", str(tmp_path), "--format", "csv"])
    rows = parse_csv(capsys.readouterr().out)
    (base,) = [
        r for r in rows if (r["dataset"], r["source"], r["column"]) == ("dtd", "ours", "Base")
    ]
    run = Job("base2new_train", "ManiPT", "dtd", 1, tmp_path).directory
    assert float(base["mean"]) == read_run_results(run)["accuracy"]
    assert float(base["difference"]) == pytest.approx(read_run_results(run)["accuracy"] - 84.38)
    assert "OPTIM.MAX_EPOCH 1" in re.split("[:;,] ", base["notes"])
    assert (tmp_path / "figures/fewshot.png").exists()


def test_every_ablation_runs_and_is_reported(root, tmp_path, overrides):
    run_in_process("ablation", root, tmp_path, overrides, ["eurosat"], [2])
    tables = {table.title: table for table in build_tables(tmp_path)}
    for title, variant in ((s.title, v) for s in load_studies() for v in s.variants):
        (row,) = [
            r for r in tables[title].rows if (r.dataset, r.method) == ("eurosat", variant.name)
        ]
        assert set(row.cells) == {"Base", "New", "HM"}
        assert not any("MANIPT" in change for change in row.changes)
    main(["report", str(tmp_path), "--draw"])
    assert {path.name for path in (tmp_path / "figures").glob("*.png")} == {
        "figure5.png",
        "figure6.png",
    }


@pytest.mark.usefixtures("forked_python")
def test_failure_does_not_stop_other_jobs_and_unfinished_jobs_resume(
    root, tmp_path, overrides, assert_cli_error, capsys
):
    output = tmp_path / "output"
    arguments = ["reproduce", "base2new", "--datasets", "dtd", "eurosat", "--seeds", "1"]
    arguments += [
        "--root",
        str(root),
        "--output-dir",
        str(output),
        "--gpus",
        "",
        "",
        "--set",
        *overrides,
    ]

    def list_actions(*more):
        main([*arguments, *more, "--dry-run"])
        return [line.split()[0] for line in capsys.readouterr().out.splitlines()[:4]]

    assert list_actions() == ["run"] * 4
    assert not output.exists()
    assert_cli_error(lambda: main(arguments), "2 jobs failed")
    log = capsys.readouterr().out
    assert "seed1: error: missing CoOp's split file" in log
    assert "seed1: its training failed" in log
    assert list_actions() == ["run", "run", "verify", "verify"]
    assert list_actions("OPTIM.LR", "0.1") == ["run", "run", "resume", "resume"]
    next(output.glob("base2new/train_base/*/*/*/*/*/results.json")).unlink()
    assert list_actions() == ["run", "run", "resume", "resume"]


def test_directory_name_has_the_overridden_shots(root, tmp_path, overrides, assert_cli_error):
    job = Job(
        "few_shot",
        "CoOp",
        "eurosat",
        1,
        tmp_path,
        extra_arguments=(*overrides, "DATASET.NUM_SHOTS", "2"),
    )
    main(job.build_arguments(root))
    assert (tmp_path / "eurosat/CoOp/vit_b16_ep100_2shots/seed1/results.json").exists()
    assert_cli_error(
        lambda: main([*job.build_arguments(root), "DATASET.SUBSAMPLE_CLASSES", "new"]),
        "the script sets",
    )
    assert not job.is_finished(read_pairs(overrides))


@pytest.mark.parametrize(
    ("protocol", "arguments", "message"),
    [
        ("base2new", ["--set", "SEED", "5"], "use --seeds"),
        ("fewshot", ["--set", "DATASET.NUM_SHOTS", "3"], "use --shots"),
        ("base2new", ["--set", "OUTPUT_DIR", "a", "--set", "OPTIM.LR", "1"], "use --output-dir"),
        ("base2new", ["--set", "TEST.NO_TEST", "True"], "ends with a test"),
        ("base2new", ["--set", "OPTIM.LR", "fast"], "must be a number"),
        ("base2new", ["--seeds", "-1"], "0 or more"),
        ("base2new", ["--seeds", "5-2"], "ascending"),
        ("base2new", ["--seeds", "1-999999999"], "up to 1,000"),
        ("base2new", ["--jobs-per-gpu", "0"], "at least 1"),
        ("base2new", ["--jobs-per-gpu", "2", "--slurm"], "local GPUs"),
        ("ablation", ["--set", "TRAINER.MANIPT.LAMBDA", "1"], "the ablations vary"),
        ("base2new", ["--trainers", "CoOp", "--set", "TRAINER.COOP.N_CTX", "16"], "make it 4"),
    ],
)
def test_invalid_arguments_are_rejected(tmp_path, assert_cli_error, protocol, arguments, message):
    common = ["--output-dir", str(tmp_path / "output"), "--dry-run"]
    assert_cli_error(lambda: main(["reproduce", protocol, *common, *arguments]), message)


def test_zero_shot_job_uses_the_overridden_split_and_keeps_a_users_log(root, tmp_path, overrides):
    arguments = ["reproduce", "base2new", "--trainers", "ZeroshotCLIP", "--datasets", "eurosat"]
    arguments += ["--seeds", "1", "--root", str(root), "--output-dir", str(tmp_path), "--gpus", ""]
    (tmp_path / "logs").mkdir()
    users_file = (
        tmp_path / "logs/base2new.train_base.eurosat.shots_16.ZeroshotCLIP.vit_b16.seed1.txt"
    )
    users_file.write_text("my notes")
    main([*arguments, "--set", *overrides, "TEST.SPLIT", "val"])
    assert [read_run_results(run)["total"] for run in tmp_path.glob("base2new/**/seed1")] == [6, 6]
    assert users_file.read_text() == "my notes"


@pytest.mark.skipif("MANIPT_TEST_SLURM" not in os.environ, reason="set MANIPT_TEST_SLURM to submit")
def test_jobs_run_through_slurm(root, tmp_path, overrides):
    arguments = [
        "reproduce",
        "fewshot",
        "--datasets",
        "eurosat",
        "--seeds",
        "1",
        "--shots",
        "1",
        "2",
    ]
    arguments += ["--root", str(root), "--output-dir", str(tmp_path), "--set", *overrides]
    main([*arguments, "--slurm", "gpus-per-node=", "cpus-per-task=1", "time=10"])
    assert len(list(tmp_path.glob("eurosat/ManiPT/*/seed1/results.json"))) == 2


def test_an_alias_shares_its_trainers_directories(tmp_path):
    (chain,) = grid.build_chains(
        "fewshot", ["2SFS", "TwoStageFewShot"], ["dtd"], [1], [4], tmp_path, ()
    )
    assert chain[0].directory.relative_to(tmp_path).parts[:2] == ("dtd", "TwoStageFewShot")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("base2new --sweep OPTIM.LR", "has no values"),
        ("base2new --sweep OPTIM.LR 1 fast", "must be a number"),
        ("base2new --sweep OPTIM.RL 1", "did you mean"),
        ("base2new --sweep OPTIM.LR 1 --sweep OPTIM.LR 2", "twice"),
        ("base2new --sweep OPTIM.LR 1 --set OPTIM.LR 2", "both name"),
        ("base2new --sweep SEED 1 2", "use --seeds"),
        (f"base2new --trainers CoOp --sweep {LAMBDA} 1", "CoOp does not read"),
        ("base2new --trainers CoOp --sweep TRAINER.COOP.N_CTX 4 8", "make it 4"),
        ("ablation --sweep OPTIM.LR 1", "sweeps already"),
    ],
)
def test_invalid_sweep_is_rejected(tmp_path, assert_cli_error, arguments, message):
    common = ["--output-dir", str(tmp_path), "--dry-run"]
    assert_cli_error(lambda: main(["reproduce", *arguments.split(), *common]), message)


def test_dry_run_counts_combinations_and_lists_downloads(root, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    arguments = [
        "--datasets",
        "eurosat",
        "dtd",
        "--root",
        str(root),
        "--output-dir",
        str(tmp_path / "o"),
    ]
    arguments += [
        "--sweep",
        "OPTIM.LR",
        "1e-3",
        "0.001",
        "0.1",
        "--sweep",
        "DATASET.TEMPLATE",
        "a/{}",
        "{}",
    ]
    main(["reproduce", "base2new", "--dry-run", *arguments])
    plan, downloads = capsys.readouterr().out.split("To download:")
    assert "48 jobs to run" in plan
    assert "sweep/DATASET.TEMPLATE=a%2F%7B%7D,OPTIM.LR=0.001/base2new/test_new/dtd" in plan
    for name in ("dtd/", "descriptions/dtd_prompt.json", "the weights of ViT-B/16"):
        assert name in downloads
    assert "eurosat" not in downloads
    assert not (tmp_path / "o").exists()


def test_seeds_take_ranges():
    assert parse_seeds(["1-20"]) == list(range(1, 21))
    assert parse_seeds(["7", "0-2", "2"]) == [7, 0, 1, 2]


@pytest.mark.usefixtures("forked_python")
def test_finished_runs_are_compared_with_their_inputs(
    root, tmp_path, tiny_model, assert_cli_error, capsys
):
    output, pairs = tmp_path / "output", ("MODEL.BACKBONE.NAME", str(tiny_model[0]))
    jobs = [
        Job("few_shot", "ZeroshotCLIP", "eurosat", s, output, 1, extra_arguments=pairs)
        for s in (1, 2)
    ]
    arguments = ["reproduce", "fewshot", "--trainers", "ZeroshotCLIP", "--datasets", "eurosat"]
    arguments += ["--shots", "1", "--output-dir", str(output), "--set", *pairs, "--seeds"]
    main(jobs[0].build_arguments(root))
    absent = tmp_path / "no-such-root"
    assert_cli_error(lambda: main([*arguments, "1", "--root", str(absent)]), "1 jobs failed")
    assert "0 jobs to run, 1 to verify" in capsys.readouterr().out
    assert not absent.exists()

    write_image(next(root.rglob("c0/8.jpg")), label=1)
    main(jobs[1].build_arguments(root))
    stale, current = (snapshot_directory(job.directory) for job in jobs)
    arguments += ["1-2", "--root", str(root)]
    assert_cli_error(lambda: main(arguments), "1 jobs failed")
    assert "was made with other test images" in capsys.readouterr().out
    assert snapshot_directory(jobs[0].directory) == stale
    main([*arguments, "--overwrite"])
    assert len({read_run_results(job.directory)["data_fingerprint"] for job in jobs}) == 1
    assert snapshot_directory(jobs[1].directory) == current


@pytest.mark.parametrize(
    ("flags", "expected"), [([], ["0", "1"]), (["--jobs-per-gpu", "2"], ["0", "0", "1", "1"])]
)
def test_each_gpu_gets_its_number_of_workers(tmp_path, monkeypatch, flags, expected):
    gpus = []
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(launch, "run_chains", lambda *arguments: gpus.append(arguments[-1]) or [])
    main(["reproduce", "base2new", "--datasets", "dtd", "--output-dir", str(tmp_path), *flags])
    assert sorted(gpus) == expected


def test_gpus_that_cuda_cannot_use_get_no_workers(tmp_path, monkeypatch, assert_cli_error):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)  # As with an outdated driver.
    assert launch.select_gpus(None) == []
    arguments = ["reproduce", "base2new", "--datasets", "dtd", "--output-dir", str(tmp_path)]
    assert_cli_error(lambda: main([*arguments, "--gpus", "0", "1"]), "cannot use CUDA")
