"""Lists the files that jobs would download."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from manipt.config import CfgNode
from manipt.config.load import read_pairs
from manipt.data.benchmark import find_benchmark
from manipt.data.sources import DatasetNotFoundError
from manipt.models import Backbone
from manipt.models.backbone import WEIGHTS_FILE
from manipt.runs.settings import find_descriptions_file, get_descriptions_name, resolve_backbone
from manipt.utils.errors import ManiptError

from .jobs import Job


def list_downloads(jobs: Sequence[Job], data_root: Path) -> list[str]:
    """Describe each missing data set, weights file and descriptions file. Nothing is fetched.

    Args:
        jobs: The jobs whose inputs are looked up.
        data_root: The directory that holds the data sets.
    """
    downloads: list[str] = []
    for dataset in dict.fromkeys(job.dataset for job in jobs):
        downloads += _list_missing_data(dataset, data_root)
    offline = {"DATASET.ROOT": str(data_root), "DATASET.DOWNLOAD": False}
    for job in dict.fromkeys(replace(job, seed=0) for job in jobs):
        cfg = job.configure(read_pairs(job.extra_arguments) | offline)
        downloads += _list_missing_model_files(cfg, training=not job.stage_spec.trained_by)
    return list(dict.fromkeys(downloads))


def _list_missing_model_files(cfg: CfgNode, training: bool) -> Iterator[str]:
    backbone = resolve_backbone(cfg)
    if not _is_downloaded(backbone):
        yield f"the weights of {backbone.name}"
    try:
        find_descriptions_file(cfg, training)
    except ManiptError:
        name, benchmark = get_descriptions_name(cfg), find_benchmark(cfg.DATASET.NAME)
        manual = f"descriptions of {benchmark.short_name} (by hand: set DATASET.DESCRIPTIONS)"
        yield f"descriptions/{name}" if name else manual


def _list_missing_data(dataset: str, data_root: Path) -> Iterator[str]:
    benchmark = find_benchmark(dataset)
    sources = [source for source in benchmark.sources if source.is_needed(data_root)]
    if not sources:
        return
    try:
        benchmark.read(data_root)  # The data may be present in another layout than the download's.
    except DatasetNotFoundError:
        downloadable = {source.target for source in sources if source.url}
        for target, advice in {source.target: source.advice for source in sources}.items():
            yield target if target in downloadable else f"{target} (by hand: {advice})"


def _is_downloaded(backbone: Backbone) -> bool:
    from huggingface_hub import try_to_load_from_cache

    if "file" in backbone.source:
        return True
    repository = backbone.source.get("hf_hub", "").rstrip("/")
    return bool(repository) and isinstance(try_to_load_from_cache(repository, WEIGHTS_FILE), str)
