"""The suites of `speed.py` that have no baseline."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from vlarmor.attacks import Attack
from vlarmor.attacks.negatives.miner import NegativeMiner
from vlarmor.attacks.negatives.pool import EmbeddedPool
from vlarmor.attacks.settings import NegativeSettings
from vlarmor.data import ShardSet
from vlarmor.data.shards.manifest import Counts
from vlarmor.data.shards.stream import ShardStream
from vlarmor.defense import HardenSettings, harden_model
from vlarmor.evaluation import RetrievalEvaluator, aggregate_trials, write_report
from vlarmor.evaluation.results import Ranks, Trial
from vlarmor.evaluation.retrieval_set import split_clean_and_adversarial
from vlarmor.models import RetrievalModel, export_model, read_record
from vlarmor.workflow import load_recipe, run
from vlarmor.workflow.recipe import HardenRecipe, format_recipe

from .common import DEVICE, make_placeholder_pairs, time_call, use_empty_cache
from .context import BenchmarkContext, Timing


def _sample_unit_vectors(count: int) -> Tensor:
    return F.normalize(torch.randn(count, 512), dim=-1)


def _sample_ranks(image_count: int) -> Ranks:
    return Ranks(tr=torch.randint(12, (image_count,)).tolist(), ir=torch.randint(12, (5 * image_count,)).tolist())


def time_mining(context: BenchmarkContext) -> Iterator[Timing]:
    """Time indexing a pool of random 512-dimensional vectors, and mining negatives in it for 32 images."""
    queries = context.pairs.take_first(32)
    for image_count in (1000, 20_000):
        embeddings = _sample_unit_vectors(image_count), _sample_unit_vectors(5 * image_count)
        pool, label = EmbeddedPool(make_placeholder_pairs(image_count), *embeddings), f"{5 * image_count:,} captions"
        seconds, miner = time_call(NegativeMiner, pool, NegativeSettings(), 0, DEVICE)
        yield Timing(f"Indexing {label}", seconds)
        seconds, _ = time_call(miner, queries, _sample_unit_vectors(32), _sample_unit_vectors(160))
        yield Timing(f"Mining for 32 images among {label}", seconds)


def time_shards(context: BenchmarkContext, model: RetrievalModel) -> Iterator[Timing]:
    """Time writing, verifying and streaming shards at the resolution of `model`."""
    attack = Attack(model, "noise")
    for image_count in (32, 512):
        seconds, shards = context.time_generation(attack, image_count)
        yield Timing(f"Reading {image_count} images and writing their shards", seconds)
        yield Timing(f"Verifying {image_count} images", time_call(shards.verify)[0])
        batches = islice(ShardStream([ShardSet(shards.directory)], 8, seed=0), image_count // 8)
        yield Timing(f"Checksumming and streaming {image_count} images, one worker", time_call(list, batches)[0])


def time_hardening(context: BenchmarkContext, model: RetrievalModel) -> Iterator[Timing]:
    """Time the default training method, with two attack steps, two captions per image and no word search."""
    directory = context.make_directory() / "model"
    settings = HardenSettings(epochs=1, batch_size=4, validations=1, lr=1e-6, refresh_steps=2, captions_per_image=2)
    total_seconds, _ = time_call(harden_model, model, [context.write_noise_shards(model, 8)], directory, settings)
    training_seconds = read_record(directory)["seconds"]
    yield Timing("Hardening step, 4 images", training_seconds / 2)
    yield Timing("Hardening setup, validation and export", total_seconds - training_seconds)


def time_scoring(context: BenchmarkContext, model: RetrievalModel) -> Iterator[Timing]:
    """Time scoring without and with re-ranking. A dual encoder yields nothing."""
    if model.fusion_encoder is None:
        return
    for image_count in (4, 26):
        clean = split_clean_and_adversarial(context.write_noise_shards(model, image_count))[0]
        evaluator = RetrievalEvaluator(model, cached=False)
        embedding_seconds, _ = time_call(evaluator.embed_set, clean)
        yield Timing(f"Scoring {image_count} images without re-ranking", embedding_seconds)
        ranking_seconds, _ = time_call(evaluator.rank_set, clean)
        yield Timing(f"Scoring {image_count} images with re-ranking", embedding_seconds + ranking_seconds)


def time_report(context: BenchmarkContext, model: RetrievalModel) -> Iterator[Timing]:
    """Time the bootstrap intervals and the report for six trials with random ranks."""

    def aggregate_and_write(trials: list[Trial]) -> None:
        write_report(aggregate_trials(trials), context.make_directory())

    template = RetrievalEvaluator(model, cached=False).run_trial(context.write_noise_shards(model, 2))
    for image_count in (200, 5000):
        gallery = {
            "owner": [index // 5 for index in range(5 * image_count)],
            "counts": Counts(images=image_count, captions=5 * image_count),
        }
        trials = []
        for stage in ("before", "after"):
            for setting in ("white_box", "transfer", "replay"):
                ranks = {"clean": _sample_ranks(image_count), "attacked": _sample_ranks(image_count)}
                trials.append(template.model_copy(update=gallery | ranks | {"stage": stage, "setting": setting}))
        yield Timing(f"Intervals and report, {image_count:,} images", time_call(aggregate_and_write, trials)[0])


def time_entry_points(context: BenchmarkContext, model: RetrievalModel) -> Iterator[Timing]:
    """Time one recipe (PGD-2, scoring and report) through each entry point. The Python timing excludes imports."""
    spec, bin_directory = export_model(model, context.make_directory() / "model", {}), Path(sys.executable).parent
    for image_count in (4, 64):
        values = {
            "output": "run",
            "model": spec,
            "data": {"train": {"path": context.train_path}, "test": {"path": context.test_path, "limit": image_count}},
            "attack": {"name": "pgd", "steps": 2, "negatives": {"pool_size": 4}},
            "train": None,
            "evaluate": {"suite": []},
        }
        recipe_path = context.make_directory() / "recipe.yaml"
        recipe_path.write_text(format_recipe(HardenRecipe.model_validate(values)), encoding="utf-8")
        for entry_point in ("Python", "vlarmor run", "accelerate launch"):
            override = f"output={context.make_directory()}"
            if entry_point == "Python":
                run_recipe = partial(run, load_recipe(recipe_path, [override]))
            else:
                program, subcommand = entry_point.split()
                command = [bin_directory / program, subcommand, recipe_path, override]
                run_recipe = partial(subprocess.run, command, check=True, capture_output=True)
            with use_empty_cache():
                seconds, _ = time_call(run_recipe)
            yield Timing(f"Measuring {image_count} images through {entry_point}", seconds)
