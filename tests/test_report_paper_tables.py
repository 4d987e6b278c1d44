"""`manipt report --format paper`."""

import json
import re

import pytest

from manipt.cli import main
from manipt.config.load import read_pairs
from manipt.workflows.report.published import read_printed_rows
from manipt.workflows.reproduce import stages
from manipt.workflows.reproduce.ablations import list_ablation_trees
from manipt.workflows.reproduce.jobs import Job

from .report_support import LAMBDA, compile_latex, parse_csv, write_base2new, write_run


def list_lines(source):
    """Return the cells of each line of the tables in `source`, without footnote marks."""
    source = re.sub(r"\\textsuperscript\{.*?\}", "", source)
    return [line.removesuffix(r" \\").split(" & ") for line in source.splitlines() if " & " in line]


def write_drift(run, drift, cosine, images=900):
    summary = {"classes": "new", "images": images, "of": 900, "cosine": {"tuned": {"mean": cosine}}}
    summary["drift"] = dict.fromkeys([32, 64, 128, 256], drift)
    (run / "drift.json").write_text(json.dumps(summary))


def test_table_1_lists_each_method_once_and_compiles(
    tmp_path, run_report_command, assert_cli_error
):
    name = r"[x] 50% & $a_b^2$ \bad{ #~ λ-Net é 中"
    (file := tmp_path / "mine.csv").write_text(
        f"method,dataset,base,novel,note\n{name},DTD,99,1,a_b"
    )
    for dataset in stages.DATASETS:
        write_base2new(tmp_path, "ManiPT", 1, 90, 60, dataset=dataset)
    methods = "MaPLe", name, "ManiPT:published", "ManiPT", "MaPLe"
    text = run_report_command("--format", "paper", "--published", file, "--methods", *methods)
    labels = re.findall(r"^(.*)\\textsuperscript\{(\d)\} &", text, re.MULTILINE)
    assert [(label[:6], mark) for label, mark in labels] == 3 * [
        *(("MaPLe", "1"), ("{[}x] ", "2"), ("ManiPT", "1"), ("ManiPT", "3"))
    ]
    assert re.search(r"\(a\) Average.*\(b\) ImageNet.*\(c\) Caltech101.*\(d\) OxfordPets", text)
    assert r"{1} & 85.82 & \textbf{78.67} & \textbf{82.09} &" in text
    assert r"{3} & \textbf{90.00} & 60.00 & 72.00 &" in text
    assert r"& -- & \textbf{99.00} & 1.00 & 1.98 & --" in text
    assert r"\textsuperscript{2}Published: a\_b." in text
    assert_cli_error(
        lambda: run_report_command("--format", "paper", "--methods", "Maple"),
        "did you mean 'MaPLe'",
    )
    compile_latex(text, tmp_path)


def test_transfer_tables_reproduce_the_papers_averages(tmp_path, run_report_command):
    for protocol, trainer in (("xd", "SparseKgCoOp"), ("xd", "ManiPT"), ("dg", "ManiPT")):
        for row in read_printed_rows(protocol):
            stage = "xd_train" if row.dataset == "imagenet" else "xd_test"
            if row.method == trainer and row.dataset != "Average":
                job = Job(stage, trainer, row.dataset, 1, tmp_path)
                if not job.directory.exists():
                    write_run(job, {"accuracy": row.cells["Accuracy"].mean})

    def get_averages(table):
        lines = list_lines(run_report_command("--format", "paper", "--table", table, "--draw"))
        return {line[0]: line[-1] for line in lines[1:]}

    assert get_averages("2")["ManiPT"] == r"\textbf{68.04}"
    assert get_averages("2")["Sparse-KgCoOp"] == "65.74"
    assert get_averages("3")["ManiPT"] == r"\textbf{61.88}"
    with_source = get_averages("sparse3")
    assert (with_source["CoOp"], with_source["Sparse-KgCoOp"]) == ("62.91", "66.10")
    assert "MaPLe" not in with_source
    source = run_report_command("--format", "paper", "--table", "all", "--draw")
    assert ["Method", "ImageNet", "-V2", "-S", "-A", "-R", "Average"] in list_lines(source)
    compile_latex(source, tmp_path)


def test_table_7_marks_the_two_best_and_shows_deviations(tmp_path, run_report_command):
    for seed, accuracy in ((1, 90), (2, 94)):
        write_run(Job("few_shot", "LinearProbe", "dtd", seed, tmp_path, 2), {"accuracy": accuracy})
    flags = "--table", "7", "--deviations", "--methods", "Linear probe CLIP", "CoOp"
    source = run_report_command("--format", "paper", "--draw", *flags)
    header, local, published = list_lines(source)
    assert header == ["Dataset", "Method", "1 shot", "2 shots", "4 shots", "8 shots", "16 shots"]
    assert local[:4] == [
        "DTD",
        "Linear probe CLIP",
        "--",
        r"\textbf{92.00}\,{\scriptsize$\pm$2.00}",
    ]
    assert published[3].startswith(r"\underline{")
    compile_latex(source, tmp_path)


def test_ablations_average_over_the_data_sets_that_all_variants_have(tmp_path, run_report_command):
    write_base2new(tmp_path, "ManiPT", 1, 10, 10, dataset="eurosat")
    for root, pairs in list_ablation_trees(tmp_path).items():
        for stage in ("base2new_train", "base2new_test"):
            job = Job(stage, "ManiPT", "dtd", 1, root)
            write_run(job, {"accuracy": 60 if pairs else 80}, read_pairs(pairs))
    source = run_report_command("--format", "paper", "--table", "4", "--draw")
    header, first, *_, last = list_lines(source)
    assert header == ["Structural Bias", "Cos. Consistency", "LLM Enrich.", "Base", "New", "HM"]
    assert first == [r"$\times$"] * 3 + ["60.00"] * 3
    assert last == [r"\checkmark"] * 3 + [r"\textbf{80.00}"] * 3
    source = run_report_command("--format", "paper", "--table", "all", "--draw")
    assert source.count(r"\caption{Ablation") == 9
    compile_latex(source, tmp_path)


def test_drift_tables_and_figure_4_keep_samples_apart(tmp_path, run_report_command):
    for seed, drift, images in ((1, 0.01, 900), (2, 0.03, 900), (3, 0.5, 600)):
        write_drift(write_base2new(tmp_path, "ManiPT", seed, 80, 70), drift, 0.99, images)
    write_drift(write_base2new(tmp_path, "ManiPT", 1, 80, 70, 75, **{LAMBDA: 0.0}), 0.2, 0.8)
    source = run_report_command("--format", "paper", "--table", "6", "17", "--figure-format", "pdf")
    assert ["DTD", "0.9900", "0.8000", "0.0200", "0.2000"] in list_lines(source)
    assert ["DTD", "0.1130", "0.1139", "0.1063", "0.0669", *["0.0200"] * 4] in list_lines(source)
    assert (tmp_path / "figures/figure4.pdf").read_bytes().startswith(b"%PDF")
    rows = parse_csv(run_report_command("--format", "csv", "--table", "17", "--draw"))
    samples = [row for row in rows if row["mean"] == "0.5"]
    assert [row["difference"] for row in samples] == [""] * 4
    assert all("600 of 900 images" in row["notes"] for row in samples)
    compile_latex(source, tmp_path)


def test_table_16_keeps_devices_apart_and_survives_saving(tmp_path, run_report_command, capsys):
    for seed, device, latency in ((1, "A", 2.0), (2, "A", 4.0), (3, "B", 50.0)):
        efficiency = {"device_name": device, "latency_ms": latency, "parameter_count": 250_000}
        results = {"accuracy": 80, "efficiency": efficiency | {"peak_memory_bytes": 1_500_000_000}}
        run = write_run(Job("base2new_train", "ManiPT", "dtd", seed, tmp_path), results)
        (run / "metrics.csv").write_text("epoch,seconds\n1,30\n2,1\n3,1\n")
    flags = ["--format", "paper", "--table", "16", "--draw"]
    source = run_report_command(*flags, "--save", tmp_path / "saved")
    assert list_lines(source)[1:] == [["DTD", "ManiPT", "1.00", "1.50", "3.00", "0.25"]]
    assert "measured on A" in source
    main(["report", str(tmp_path / "saved"), *flags])
    assert capsys.readouterr().out == source
    compile_latex(source, tmp_path)


@pytest.mark.parametrize("output_format", ["paper", "text"])
@pytest.mark.parametrize(
    ("table", "message"),
    [("3", "reproduce dg"), ("9", "reproduce ablation"), ("6", "manipt drift"), ("5", "unknown")],
)
def test_table_without_runs_names_its_command(
    tmp_path, run_report_command, assert_cli_error, output_format, table, message
):
    write_base2new(tmp_path, "ManiPT", 1, 80, 70)
    assert_cli_error(
        lambda: run_report_command("--format", output_format, "--table", table), message
    )
