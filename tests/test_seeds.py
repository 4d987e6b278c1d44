"""Each run has independent random state, also in threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image

from manipt.cli import main
from manipt.config.load import override_config
from manipt.data.transforms import create_train_transform
from manipt.runs.run import prepare_run
from manipt.training.engine import BuiltinEngine
from manipt.training.execute import execute
from manipt.utils.seeds import RandomStream, ThreadLocalGenerator

from .support import are_tensors_equal, load_prompt_tensors, make_cfg, read_run_results


def test_random_stream_continues_the_sequence_of_its_seed():
    expected = torch.rand(4, generator=torch.Generator().manual_seed(3))
    stream, actual = RandomStream(3), []
    for _ in range(4):
        state = torch.get_rng_state()
        with stream.activate():
            assert torch.initial_seed() == 3
            actual.append(torch.rand(1))
        assert torch.equal(torch.get_rng_state(), state)
        torch.rand(5)
    assert torch.equal(torch.cat(actual), expected)


def test_crops_are_those_of_the_seeded_default_generator_and_do_not_use_it():
    augmentations = ("random_resized_crop", "random_flip", "randaugment")
    transform = create_train_transform(
        32, override_config(make_cfg("CoOp"), {"INPUT.TRANSFORMS": augmentations}).INPUT
    )
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 70, 3), "uint8"))
    for seed in range(40):
        torch.manual_seed(seed)
        expected, state = transform(image), torch.get_rng_state()
        with ThreadLocalGenerator(seed):
            assert torch.equal(transform(image), expected)
        assert torch.equal(torch.get_rng_state(), state)


def test_runs_in_threads_equal_separate_runs(tiny_model, root, tmp_path, monkeypatch):
    """CoOp caches the features of its crops, and CLIP-LoRA has dropout."""
    jobs = [("CoOp", 1), ("CoOp", 2), ("CLIPLoRA", 3), ("CLIPLoRA", 4)]
    barrier = threading.Barrier(len(jobs))

    def train(job, name):
        trainer, seed = job
        directory = tmp_path / f"{name}{seed}"
        settings = {"SEED": seed, "OUTPUT_DIR": str(directory), "DATASET.ROOT": str(root)}
        settings |= {"MODEL.BACKBONE.NAME": str(tiny_model[0]), "DATASET.NUM_SHOTS": 2}
        settings |= {"OPTIM.MAX_EPOCH": 3, "DATALOADER.TRAIN_X.BATCH_SIZE": 4}
        if name == "threaded":
            barrier.wait(timeout=60)
        run = prepare_run(override_config(make_cfg(trainer), settings))
        execute(run, BuiltinEngine(run))
        return directory

    with ThreadPoolExecutor(len(jobs)) as pool:
        threaded = list(pool.map(lambda job: train(job, "threaded"), jobs))
    assert torch.get_deterministic_debug_mode() == 0
    cached = [train(job, "cached") for job in jobs]
    monkeypatch.setenv("MANIPT_CACHE_GB", "0")
    for job, first, second in zip(jobs, threaded, cached, strict=True):
        expected = load_prompt_tensors(train(job, "separate"))
        assert are_tensors_equal(load_prompt_tensors(first), expected)
        assert are_tensors_equal(load_prompt_tensors(second), expected)
        assert (first / "log.txt").read_text().count("Finish training") == 1


def test_seed_0_and_the_seed_of_a_config_file_are_applied(train, tmp_path):
    first, second = (train(directory=name, flags=["--seed", 0]) for name in "ab")
    assert read_run_results(first)["seed"] == 0
    assert are_tensors_equal(load_prompt_tensors(first), load_prompt_tensors(second))
    assert not are_tensors_equal(load_prompt_tensors(first), load_prompt_tensors(train()))
    main(["train", "--config-file", str(first / "config.yaml"), "--output-dir", f"{tmp_path}/c"])
    assert are_tensors_equal(load_prompt_tensors(first), load_prompt_tensors(tmp_path / "c"))
