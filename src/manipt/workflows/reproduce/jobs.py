"""One job of a protocol: its settings and its directory in CoOp's output tree."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from manipt.config import CfgNode
from manipt.config.load import FlatConfig
from manipt.data.benchmark import find_benchmark
from manipt.method import METHODS
from manipt.runs.directory import RunDirectory
from manipt.runs.inheritance import configure_test
from manipt.runs.settings import configure, find_recipe_file
from manipt.utils.errors import ManiptError, abbreviate_list
from manipt.utils.plugins import get_requested_plugins

from .stages import STAGES, Stage


@dataclass(frozen=True)
class Job:
    """One stage of a protocol for one trainer, data set and seed.

    Attributes:
        stage: A key of `STAGES`.
        trainer: The method's registered name.
        dataset: Either name of the data set.
        seed: The run's seed.
        output_root: The root of the output tree.
        shots: The number of training images per class.
        recipe: A recipe's name or YAML file. By default, the method's published recipe.
        extra_arguments: Further `KEY VALUE` arguments.
    """

    stage: str
    trainer: str
    dataset: str
    seed: int
    output_root: Path
    shots: int = 16
    recipe: str = ""
    extra_arguments: tuple[str, ...] = ()

    @property
    def stage_spec(self) -> Stage:
        """The definition of the job's stage."""
        return STAGES[self.stage]

    @cached_property
    def training(self) -> Job:
        """The job whose prompts this job evaluates, or this job if it trains."""
        if not self.stage_spec.trained_by:
            return self
        dataset = self.stage_spec.source_dataset or self.dataset
        return replace(self, stage=self.stage_spec.trained_by, dataset=dataset)

    @cached_property
    def config_file(self) -> Path:
        """The recipe's YAML file."""
        if self.recipe.endswith((".yaml", ".yml")):
            return Path(self.recipe)
        dataset = find_benchmark(self.training.dataset).name
        published = METHODS[self.trainer].select_recipe(
            dataset, self.stage_spec.protocol, self.shots
        )
        return find_recipe_file(self.trainer, self.recipe or published)

    @cached_property
    def directory(self) -> Path:
        """The run's directory."""
        return self.output_root / self.stage_spec.directory_template.format(
            dataset=find_benchmark(self.dataset).short_name,
            trainer=self.trainer,
            recipe=self.config_file.stem,
            shots=self.shots,
            seed=self.seed,
        )

    @property
    def model_dir(self) -> Path | None:
        """The directory of the prompts to evaluate, if the job evaluates any."""
        has_prompts = self.stage_spec.trained_by and METHODS[self.trainer].learns
        return self.training.directory if has_prompts else None

    @property
    def protocol_settings(self) -> FlatConfig:
        """The settings that the path of the run's directory encodes."""
        return {
            "TRAINER.NAME": self.trainer,
            "DATASET.NAME": self.dataset,
            "DATASET.NUM_SHOTS": self.shots,
            "DATASET.SUBSAMPLE_CLASSES": self.stage_spec.classes,
            "TEST.GENERALISED": self.stage_spec.is_generalised,
            "SEED": self.seed,
        }

    @property
    def settings(self) -> FlatConfig:
        """`protocol_settings` with the output directory."""
        return self.protocol_settings | {"OUTPUT_DIR": str(self.directory)}

    def configure(self, overrides: FlatConfig) -> CfgNode:
        """Return the recipe's settings with `overrides` applied.

        If the recipe is no longer shipped, an existing run's `config.yaml` replaces it.
        """
        run = RunDirectory(self.directory)
        is_retired = not self.config_file.exists() and run.is_run()
        return configure(self.settings | overrides, run.config if is_retired else self.config_file)

    def resolve(self, overrides: FlatConfig, model_dir: Path | None = None) -> CfgNode:
        """Return the settings that the job runs with. A test inherits those of its training run.

        Args:
            overrides: Settings that take precedence over all others.
            model_dir: The training run's directory, if it is not the one in the output tree.
        """
        training = model_dir or self.training.directory
        is_test = bool(model_dir or self.stage_spec.trained_by)
        has_run = is_test and RunDirectory(training).is_run()
        if not (model_dir or has_run):
            return self.configure(overrides)
        recipe = None if has_run else self.config_file
        return configure_test(self.settings | overrides, training, recipe)

    def require_training(self) -> None:
        """Check that a test's training run exists.

        Raises:
            ManiptError: If it does not. The message lists the recipes that do have a run.
        """
        if self.model_dir is None or self.model_dir.exists():
            return
        template = replace(self.training, output_root=Path(), recipe="*").directory.as_posix()
        pattern = re.escape(template).replace(r"\*", "(.+)")
        recipes = [
            match[1]
            for path in sorted(self.output_root.glob(template))
            if (match := re.fullmatch(pattern, path.relative_to(self.output_root).as_posix()))
        ]
        fix = f"run {self.stage_spec.trained_by} first"
        if recipes:
            fix += f", or set CFG={recipes[0]} (--recipe) to test the run of that recipe"
            fix += f"; there are also runs of {abbreviate_list(recipes[1:])}" if recipes[1:] else ""
        raise ManiptError(f"there are no trained prompts in {self.model_dir}; {fix}")

    def is_finished(self, overrides: FlatConfig) -> bool:
        """Return whether the run has all its outputs, under the job's settings and `overrides`.

        The images, weights and plug-ins are not compared here. Running the job compares them.
        """
        run, is_training = RunDirectory(self.directory), not self.stage_spec.trained_by
        try:
            results = run.read_results()
            if results is None or run.list_missing_files():
                return False
            if self.model_dir and run.has_tested_other_prompts(RunDirectory(self.model_dir)):
                return False
            cfg = self.resolve(overrides)
            if is_training and cfg.TEST.VALIDATE and "val_accuracy" not in results:
                return False
            return not (
                run.list_unsaved_splits(cfg) or run.find_changed_settings(cfg, True, is_training)
            )
        except ManiptError:
            return False

    def build_arguments(self, data_root: Path) -> list[str]:
        """Return the arguments of the `manipt` command that runs the job on `data_root`."""
        arguments = ["run", "--root", data_root, "--output", self.output_root]
        arguments += ["--shots", self.shots, f"--recipe={self.recipe}"]
        arguments += [self.stage, self.trainer, self.dataset, self.seed]
        # Slurm may not export MANIPT_PLUGINS to the compute node.
        plugins = [f"--plugin={name}" for name in get_requested_plugins()]
        return [*map(str, arguments), *self.extra_arguments, *plugins]
