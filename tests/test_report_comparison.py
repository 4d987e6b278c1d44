"""`manipt report --compare`."""

import pytest
from scipy.stats import ttest_rel

from .report_support import parse_csv, write_base2new


def test_paired_interval_matches_scipy_on_the_shared_seeds(
    tmp_path, run_report_command, assert_cli_error
):
    first, second = [70, 76, 64], [68, 75, 61]
    for seed, (a, b) in enumerate(zip(first, second, strict=True), 1):
        for dataset, shift in (("dtd", 0), ("eurosat", 4)):
            write_base2new(tmp_path, "ManiPT", seed, 90, a + shift, dataset=dataset)
            write_base2new(tmp_path, "CoOp", seed, 90, b, dataset=dataset)
    write_base2new(tmp_path, "ManiPT", 4, 1, 1)
    write_base2new(tmp_path, "MaPLe", 5, 1, 1)
    rows = parse_csv(run_report_command("--compare", "ManiPT", "CoOp", "--format", "csv"))
    low, high = ttest_rel(first, second).confidence_interval()
    for dataset, shift, verdict in (("dtd", 0, "includes"), ("Average of 2", 2, "excludes")):
        selected = [row for row in rows if (row["dataset"], row["method"]) == (dataset, "New")]
        assert [float(row["mean"]) - shift for row in selected] == pytest.approx([2, low, high])
        assert (selected[0]["seeds"], selected[0]["notes"]) == ("3", f"the interval {verdict} 0")
    assert_cli_error(
        lambda: run_report_command("--compare", "ManiPT", "MaPLe"), "same data set and seed"
    )
    assert_cli_error(
        lambda: run_report_command("--compare", "ManiPT", "coop"), "did you mean 'CoOp'"
    )
