"""Check a GPU's results against the CPU's, run the complete pipeline on it, and print timings. It needs no download.

The models have the official sizes and random weights. The exit status is 1 if a result differs from the CPU's.
"""

import argparse
import copy
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from harness import random_models
from harness.common import COMPUTE_DTYPE, CPU, DEVICE, print_header, print_row, time_call, use_empty_cache
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from vlarmor.attacks import Attack
from vlarmor.attacks.image.pgd import LinfBall, ProjectedGradientAscent
from vlarmor.attacks.negatives.faiss_index import NearestNeighborIndex
from vlarmor.data import ShardSet
from vlarmor.demo.dataset import load_scenes
from vlarmor.evaluation import RetrievalEvaluator
from vlarmor.evaluation.retrieval_set import split_clean_and_adversarial
from vlarmor.models import RetrievalModel, export_model
from vlarmor.models.batching import infer_image_batch_size
from vlarmor.models.introspection import compile_image_encoder
from vlarmor.runtime.devices import set_fp32_precision
from vlarmor.workflow import run
from vlarmor.workflow.entry_point import cli_context
from vlarmor.workflow.recipe import HardenRecipe


class _CheckResult(NamedTuple):
    name: str
    value: str
    passed: bool = True


def _compute_outputs(model: RetrievalModel, pixels: Tensor, captions: list[str]) -> list[Tensor]:
    """Return the image embeddings, text embeddings and pixel gradients, each of shape (n, -1) on the CPU."""
    pixels = pixels.to(model.device, copy=True).requires_grad_()
    image, text = model.encode_images(pixels).embedding, model.encode_texts(captions).embedding
    (gradient,) = torch.autograd.grad((image * text).sum(), pixels)
    return [output.detach().flatten(1).cpu() for output in (image, text, gradient)]


def _check_model(cpu_model: RetrievalModel) -> Iterator[_CheckResult]:
    samples = Attack(cpu_model, "none", precision="fp32")(load_scenes("test").take_first(4))
    inputs = torch.stack([sample.adversarial for sample in samples]) / 255, [sample.captions[0] for sample in samples]
    device_model, expected = copy.deepcopy(cpu_model).to(DEVICE), _compute_outputs(cpu_model, *inputs)
    for dtype in dict.fromkeys([torch.float32, COMPUTE_DTYPE]):
        with set_fp32_precision("fp32"):
            actual = _compute_outputs(device_model.to_frozen(dtype), *inputs)
        cosines = [
            float(torch.cosine_similarity(*pair, eps=1e-20).min()) for pair in zip(expected, actual, strict=True)
        ]
        passed = min(cosines) > 0.999 if dtype == torch.float32 else min(cosines[:2]) > 0.99 and cosines[2] > 0.5
        name = f"{cpu_model.name}, {dtype}: cosine to the CPU's image, text, gradient"
        yield _CheckResult(name, f"{np.round(cosines, 4)}", passed)
    clean = split_clean_and_adversarial(samples)[0]
    cpu_ranks, device_ranks = (
        RetrievalEvaluator(model, cached=False).rank_set(clean) for model in (cpu_model, device_model)
    )
    agreement = float(np.mean(np.array(cpu_ranks.tr + cpu_ranks.ir) == np.array(device_ranks.tr + device_ranks.ir)))
    yield _CheckResult(f"{cpu_model.name}: ranks equal to the CPU's", f"{agreement:.0%}", agreement > 0.9)


def _check_faiss() -> _CheckResult:
    vectors = torch.nn.functional.normalize(torch.randn(20_000, 256))
    cpu_ids, device_ids = (
        NearestNeighborIndex(vectors, device).find_nearest(vectors[:64], [np.empty(0, int)] * 64, 10)
        for device in (CPU, DEVICE)
    )
    agreement = float(np.mean(np.array(cpu_ids) == np.array(device_ids)))
    return _CheckResult("FAISS neighbors equal to the CPU's", f"{agreement:.0%}", agreement > 0.99)


def _count_synchronizations(function: Callable[[], object]) -> int:
    if DEVICE.type != "cuda":
        return 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        function()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def _time_pixel_loop(model: RetrievalModel, small: bool, peak_tflops: float | None) -> Iterator[_CheckResult]:
    model = copy.deepcopy(model).to(DEVICE, COMPUTE_DTYPE)
    clean = torch.rand(2 if small else infer_image_batch_size(model), 3, *model.preprocess.size, device=DEVICE)

    def run_pgd(encoder: RetrievalModel, steps: int) -> Tensor:
        return ProjectedGradientAscent(steps, 1 / 255).run(
            lambda pixels: encoder.encode_images(pixels).embedding[:, 0], LinfBall(clean, 2 / 255), clean
        )[0]

    with FlopCounterMode(display=False) as flop_counter:
        run_pgd(model, 1)
    synchronization_count = _count_synchronizations(lambda: run_pgd(model, 2))
    yield _CheckResult(f"{model.name}: device synchronizations in two steps", str(synchronization_count))
    for label, encoder in (("pixel loop", model), ("pixel loop, compiled", compile_image_encoder(model))):
        float(run_pgd(encoder, 2).sum())  # Warms up. The conversion to float synchronizes the device.
        start = perf_counter()
        float(run_pgd(encoder, 10).sum())
        step_seconds = (perf_counter() - start) / 10
        value = f"{1e3 * step_seconds / len(clean):.2f} ms per image and step, batch of {len(clean)}"
        if DEVICE.type == "cuda":  # FlopCounterMode does not count vlarmor's CPU kernels.
            tflops = flop_counter.get_total_flops() / step_seconds / 1e12
            value += f", {tflops:.3g} TFLOPS"
            if peak_tflops:
                value += f", {tflops / peak_tflops:.0%} of peak"
        yield _CheckResult(f"{model.name}: {label}", value)
        torch.compiler.reset()


def _time_pipeline(
    model: RetrievalModel, surrogate: RetrievalModel, directory: Path, small: bool
) -> Iterator[_CheckResult]:
    train_count, test_count = (4, 2) if small else (128, 32)
    values = {
        "output": str(directory / "run"),
        "model": export_model(model, directory / "model", {}),
        "data": {
            "train": {"path": "scenes", "split": "train", "limit": train_count},
            "test": {"path": "scenes", "split": "test", "limit": test_count},
        },
        "attack": {
            "masked_lm": random_models.save_masked_lm(directory / "lm", small),
            "meaning": {"keep": False},
            "negatives": {"pool_size": 2 * train_count},
            "cfsa": {"calibration_size": test_count},
            "steps": 2 if small else 10,
        },
        "train": {"epochs": 1, "batch_size": test_count, "validations": 1},
        "evaluate": {
            "surrogates": [export_model(surrogate, directory / "surrogate", {})],
            "transfer": ["pgd"],
            "steps": [2],
            "depth": 1,
        },
    }
    seconds, results = time_call(run, HardenRecipe.model_validate(values))
    yield _CheckResult("Complete pipeline", f"{seconds:.0f} s")
    manifest = ShardSet(directory / "run" / "shards" / "train-0").manifest
    value = f"{1e3 * manifest.seconds_per_image:.0f} ms per image; total seconds by stage: {manifest.seconds}"
    yield _CheckResult("sam-aet+cfsa on ALBEF", value)
    assert results.training is not None
    yield _CheckResult("Hardening ALBEF", f"{1e3 * results.training.seconds / train_count:.0f} ms per image")


def _run_checks(small: bool, peak_tflops: float | None) -> Iterator[_CheckResult]:
    architectures = ["ViT-S-32-alt"] if small else ["ViT-B-16", "RN101"]
    models = [random_models.build_albef(small), *map(random_models.build_clip, architectures)]
    yield _check_faiss()
    for model in models:
        yield from _check_model(model)
        yield from _time_pixel_loop(model, small, peak_tflops)
    with use_empty_cache() as directory:
        yield from _time_pipeline(models[0], models[1], directory, small)


def main() -> None:
    """Print one table row per check, and exit with 1 if any check failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peak-tflops", type=float, help="the device's peak dense bf16 throughput, such as 989")
    parser.add_argument("--small", action="store_true", help="use small models, to try the command on a CPU")
    arguments = parser.parse_args()
    device_name = torch.cuda.get_device_name(DEVICE) if DEVICE.type == "cuda" else "the CPU, against itself"
    print(f"On {device_name}, with torch {torch.__version__}\n")
    print_header("Check", "Result")
    exit_code = 0
    for name, value, passed in _run_checks(arguments.small, arguments.peak_tflops):
        print_row(name, value if passed else f"{value} FAILED")
        if not passed:
            exit_code = 1
    sys.exit(exit_code)


if __name__ == "__main__":
    with cli_context():
        main()
