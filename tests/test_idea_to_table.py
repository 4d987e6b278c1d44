"""Runs the section "From an idea to a table" of docs/extending.md."""

import re
import shlex
from pathlib import Path

from manipt.cli import main
from manipt.data import DATASETS
from manipt.method import METHODS
from manipt.utils import plugins

from .report_support import compile_latex
from .support import read_run_results
from .test_scripts import CHECKOUT


def test_commands_of_the_page_run(tiny_model, root, tmp_path, monkeypatch, capsys, forked_python):
    """With the tiny CLIP, two epochs and two seeds."""
    page = (CHECKOUT / "docs/extending.md").read_text()
    section = page.split("## From an idea to a table")[1].split("\n## ")[0]
    blocks = re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL)
    monkeypatch.chdir(tmp_path)  # The default data root is `root`.
    for registry in (METHODS, DATASETS):
        monkeypatch.setattr(registry, "_entries", registry.get_entries())
    monkeypatch.setattr(plugins, "_imported_plugins", set())
    Path("spread.py").write_text(dict(blocks)["python"])
    Path("others.csv").write_text(dict(blocks)["csv"])
    overrides = f"--seeds 1 2 --set MODEL.BACKBONE.NAME {tiny_model[0]} OPTIM.MAX_EPOCH 2"
    script = "".join(code for language, code in blocks if language == "bash").replace("\\\n", "")
    (_, variable), *commands, _ = map(shlex.split, script.splitlines())
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv(*variable.split("="))
    outputs = []
    for _, *arguments in commands:
        if arguments[0] == "reproduce":
            arguments += overrides.split()
        main(arguments[:-2] if ">" in arguments else arguments)
        outputs.append(capsys.readouterr().out)
    plan, _, swept, _, compared, generalised_plan, generalised, table = outputs

    assert "8 jobs to run, 0 to verify\nTo download: nothing" in plan
    assert re.search(r"Method +WEIGHT +n +Validation +Base +New +HM", swept)
    assert swept.count("best by validation") == 1
    assert {path.name.split("-")[0] for path in Path("output/figures").glob("*.png")} == {
        "base2new",
        "generalised",
        "curves",
        "reliability",
        "tsne",
    }
    run = next(Path("output/sweep/TRAINER.SPREAD.WEIGHT=2.0").glob("*/train_base/**/seed1"))
    header = (run / "metrics.csv").read_text().splitlines()[0].split(",")
    assert {"loss_overlap", "loss_cross_entropy", "accuracy", "new_accuracy"} <= set(header)
    assert "val_accuracy" in read_run_results(run)
    assert "Spread minus CoOp" in compared
    assert "4 jobs to run, 4 to verify" in generalised_plan
    assert re.search(r"HM +Overall +Base alone", generalised)
    assert "tested with" not in generalised
    assert "Chosen by validation accuracy: TRAINER.SPREAD.WEIGHT" in table
    compile_latex(table, tmp_path)
