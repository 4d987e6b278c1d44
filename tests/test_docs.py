"""The examples in the docs run as written, the links resolve, and the API reference is current."""

import re
import runpy
import shlex

import pytest
import torch
import yaml

import manipt
from manipt.cli import main
from manipt.config.load import get_config_path
from manipt.data import DATASETS
from manipt.method import METHODS
from manipt.workflows.report.protocols import build_tables

from .image_trees import write_tree
from .support import TINY_CLASS_NAMES, load_prompt_tensors, read_run_results, write_image
from .test_scripts import CHECKOUT


def read_code_blocks(page):
    """Return the language and the content of each fenced block of `page`."""
    text = (CHECKOUT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)


def read_examples(page):
    return [code for language, code in read_code_blocks(page) if language == "python"]


def test_tutorial_runs(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    outputs = []
    for language, code in read_code_blocks("tutorial.md"):
        if language == "python":
            exec(code, {})
            outputs.append(capsys.readouterr().out)
        elif language == "bash":
            for command in code.replace("ViT-B/32", tiny_model[0].as_posix()).splitlines():
                main(shlex.split(command)[1:])
                outputs.append(capsys.readouterr().out)
    _, fit_output, predict_output, evaluate_output, _, python_output = outputs

    assert len(list(tmp_path.glob("digits/*/*.png"))) == 100
    assert re.search(r"zero-shot +[\d.]+%\n +tuned +[\d.]+%", fit_output)
    assert (tmp_path / "run/confusion.png").is_file()
    assert len(set(re.findall(r"\d+\.png", predict_output))) == 6
    assert "new_digits/confusion.png" in evaluate_output.replace("\\", "/")
    assert len((tmp_path / "run-coop/metrics.csv").read_text().splitlines()) == 1 + 10
    assert re.fullmatch(r"((zero|one|two|three|four) [01]\.\d+\n){2}", python_output)


def test_api_reference_is_current():
    generator = runpy.run_path(str(CHECKOUT / "tools/generate_api_reference.py"))
    page = (CHECKOUT / "docs/api.md").read_text(encoding="utf-8")

    assert page == generator["render_reference"](), "Run python tools/generate_api_reference.py"
    assert set(manipt.__all__) <= set(re.findall(r"^### (\w+)", page, re.MULTILINE))


def test_the_added_method_trains_and_loads_onto_new_classes(
    tiny_model, root, tmp_path, monkeypatch
):
    """The page's code, with the recipe and the command that the page asks for."""
    page = (CHECKOUT / "docs/extending.md").read_text()
    monkeypatch.chdir(tmp_path)  # the default data root is `root`
    monkeypatch.setattr(METHODS, "_entries", METHODS.get_entries())
    (plugin := tmp_path / "anchored_vpt.py").write_text(read_examples("extending.md")[1])
    monkeypatch.setenv("MANIPT_PLUGINS", plugin.name)
    recipe = yaml.safe_load(get_config_path("trainers", "ManiPT", "vit_b16_ep50.yaml").read_text())
    del recipe["TRAINER"]
    recipe_path = tmp_path / re.search(r"`(configs/trainers/\w+/\w+\.yaml)`", page)[1]
    recipe_path.parent.mkdir(parents=True)
    recipe_path.write_text(yaml.safe_dump(recipe))
    command = re.search(r"^manipt run (base2new_train .*)", page, re.MULTILINE)[1].split()

    def train(output, *pairs):
        overrides = "MODEL.BACKBONE.NAME", str(tiny_model[0]), "OPTIM.MAX_EPOCH", "3"
        main(["run", "--output", output, *command, *overrides, *pairs])
        return load_prompt_tensors(next((tmp_path / output).glob("base2new/train_base/**/seed1")))[
            "prompts"
        ]

    prompts = train("output")
    assert prompts.shape == (3, 4, 48)
    assert not torch.allclose(prompts, train("unconstrained", command[-2], "0"), atol=1e-4)
    main(["run", "base2new_test", *command[1:4]])
    test_results = read_run_results(next(tmp_path.glob("output/base2new/test_new/**/seed1")))
    assert [row["name"] for row in test_results["per_class"]] == TINY_CLASS_NAMES[3:]


def test_the_example_of_edits_and_the_added_data_set_train(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for registry in (METHODS, DATASETS):
        monkeypatch.setattr(registry, "_entries", registry.get_entries())
    (tmp_path / "lora.py").write_text(read_examples("extending.md")[2])
    (tmp_path / "fabrics.py").write_text(read_examples("extending.md")[3])
    for split in ("train", "val", "test"):
        write_tree(tmp_path / "data/fabrics" / split, {"red": 2, "green": 2})
    arguments = "run few_shot CoOpWithLoRA fabrics 1 OPTIM.MAX_EPOCH 2 MODEL.BACKBONE.NAME"
    main([*arguments.split(), str(tiny_model[0]), "--plugin=lora.py", "--plugin=fabrics.py"])
    learned = load_prompt_tensors(next(tmp_path.glob("output/fabrics/**/seed1")))
    assert learned["edits.vision/0/v.up.weight"].abs().max() > 0


def test_the_python_and_onnx_examples(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_tree(tmp_path / "photos", {"red": 3, "green": 3})
    write_image(tmp_path / "photo.jpg", 0)
    library, estimator, onnx = read_examples("own-images.md")
    exec(library.replace("ViT-B/32", tiny_model[0].as_posix()), {})
    assert re.search(r"\n(banded|dotted|striped) 0\.\d+\n", capsys.readouterr().out)
    exec(estimator.replace("ViT-B/32", tiny_model[0].as_posix()), {})
    assert capsys.readouterr().out == "[1. 1. 1.]\n"
    main(["export", "run", "--onnx", "model.onnx"])
    pytest.importorskip("onnxruntime")
    exec(onnx, {})
    assert (
        capsys.readouterr().out.split()[-1] == manipt.load("run").predict("photo.jpg")[0][0].label
    )


def test_the_table_of_results_has_every_committed_run():
    base2new, *_ = build_tables(CHECKOUT / "results", skipped := {})
    page = re.sub(r" ± [\d.]+", "", (CHECKOUT / "docs/results.md").read_text(encoding="utf-8"))
    rows = [row for row in base2new.rows if row.cells and not row.paper]
    assert rows
    assert not skipped
    for row in rows:
        # The linear probe cannot score new classes.
        columns = ["Base"] if row.method == "LinearProbe" else base2new.columns
        means = [f"{row.cells[column].mean:.2f}" for column in columns]
        cells = [row.dataset, row.method, str(row.cells["Base"].seeds), *means]
        (line,) = [
            line for line in page.splitlines() if line.startswith(f"| {' | '.join(cells)} |")
        ]
        # The last column names a recipe or a split that is not the default.
        change = re.sub(r"`(.*)`", r"recipe \1", line.split("|")[-2].strip())
        assert change in row.changes if change else not row.changes


@pytest.mark.parametrize(
    "page", sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")]), ids=lambda p: p.name
)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
