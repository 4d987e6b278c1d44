"""Expands a protocol into chains of jobs: a training run, then the tests of its prompts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from manipt.config.load import FlatConfig, flatten_config, read_pairs
from manipt.method import METHODS
from manipt.runs.settings import get_run_keys
from manipt.utils.errors import ManiptError

from .ablations import list_ablation_trees
from .jobs import Job
from .stages import DATASETS, TARGETS
from .sweeps import get_sweep_root, parse_combination

Chain = list[Job]

# The keys that the grid sets for each job, with the advice for a user who overrides one.
GRID_KEYS = {
    "SEED": "use --seeds",
    "DATASET.NUM_SHOTS": "use --shots",
    "DATASET.NAME": "use --datasets",
    "TRAINER.NAME": "use --trainers",
    "OUTPUT_DIR": "use --output-dir",
    "DATASET.SUBSAMPLE_CLASSES": "the protocol chooses the classes",
    "TEST.GENERALISED": "use the protocol `generalised`",
    "RESUME": "each job resumes by itself",
    "TEST.NO_TEST": "each job ends with a test",
}


def validate_overrides(protocol: str, overrides: FlatConfig, swept: FlatConfig) -> None:
    """Check that every job of `protocol` can use the keys of `--set` and `--sweep`.

    Raises:
        ManiptError: If the grid or an ablation sets one of them, or both flags name the same key.
    """
    for flag, settings in (("--set", overrides), ("--sweep", swept)):
        for key in settings:
            if key in GRID_KEYS:
                raise ManiptError(f"{flag} cannot change {key}; {GRID_KEYS[key]}")
    if shared := overrides.keys() & swept.keys():
        raise ManiptError(f"--set and --sweep both name {min(shared)}; keep one")
    if protocol != "ablation":
        return
    if swept:
        raise ManiptError("the ablations are sweeps already; use --sweep with base2new")
    ablated = {key for pairs in list_ablation_trees(Path()).values() for key in pairs[::2]}
    if shared := overrides.keys() & ablated:
        raise ManiptError(
            f"--set cannot change {min(shared)}, which the ablations vary; use base2new"
        )


def validate_job_settings(job: Job) -> None:
    """Check that each override of `job` is valid and takes effect.

    Raises:
        ManiptError: If a value is invalid, or the method replaces it, as CoOp derives `N_CTX` from
            `CTX_INIT`.
    """
    overrides = read_pairs(job.extra_arguments)
    resolved, keys = flatten_config(job.configure(overrides)), get_run_keys(METHODS[job.trainer])
    for name, value in overrides.items():
        if resolved[name] != keys[name].parse(name, value):
            raise ManiptError(
                f"{name} {value} would have no effect: {job.trainer}'s other settings make it "
                f"{resolved[name]!r}; change those too"
            )


def build_chains(
    protocol: str,
    trainers: Sequence[str],
    datasets: Sequence[str],
    seeds: Sequence[int],
    shots: Sequence[int],
    output_root: Path,
    pairs: tuple[str, ...],
) -> Iterator[Chain]:
    """Yield a chain for each training run of the grid.

    Args:
        protocol: A protocol of `manipt reproduce`.
        trainers: Names or aliases of methods.
        datasets: The data sets, or the targets of `xd` and `dg`. If empty, the paper's.
        seeds: The seeds.
        shots: The numbers of training images per class.
        output_root: The root of the output tree.
        pairs: `KEY VALUE` arguments for every job.
    """
    datasets = datasets or TARGETS.get(protocol, DATASETS)
    if protocol == "ablation":
        for root, ablated in list_ablation_trees(output_root).items():
            yield from build_chains(
                "base2new", ["ManiPT"], datasets, seeds, shots, root, pairs + ablated
            )
        return
    test_stage = "base2new_all" if protocol == "generalised" else "base2new_test"
    stages = ["few_shot"] if protocol == "fewshot" else ["base2new_train", test_stage]
    canonical_names = dict.fromkeys(METHODS[name].__name__ for name in trainers)
    for trainer, shot_count, seed in product(canonical_names, shots, seeds):
        job = Job(
            "xd_train", trainer, "imagenet", seed, output_root, shot_count, extra_arguments=pairs
        )
        if protocol in TARGETS:
            yield [job, *(replace(job, stage="xd_test", dataset=name) for name in datasets)]
        else:
            for name in datasets:
                yield [replace(job, stage=stage, dataset=name) for stage in stages]


def expand_sweep(chains: Iterable[Chain], combinations: Sequence[FlatConfig]) -> Iterator[Chain]:
    """Yield each of `chains` once for each distinct one of `combinations`.

    Swept jobs get `TEST.VALIDATE True`, because the report selects by validation accuracy.
    """
    for chain in chains:
        by_root = {
            get_sweep_root(
                parse_combination(values, chain[0].trainer), chain[0].output_root
            ): values
            for values in combinations
        }
        for root, values in by_root.items():
            pairs = sum(values.items(), chain[0].extra_arguments)
            if values:
                pairs += ("TEST.VALIDATE", "True")
            yield [replace(job, output_root=root, extra_arguments=pairs) for job in chain]
