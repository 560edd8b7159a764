"""Time every user-facing operation, against a baseline where one exists. Use an idle machine.

It needs a local copy of github.com/jiaxiaojunQAQ/SA-AET, and torchattacks and clip_benchmark installed. Image counts
include the images' captions. vlarmor runs in bf16 where the hardware supports it, and each baseline then runs in both
bf16 and float32.
"""

import argparse
import platform
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from harness import baseline_timings, stage_timings
from harness.common import DEVICE, print_header, print_row, use_empty_cache
from harness.context import BenchmarkContext, Timing

from vlarmor.runtime.devices import get_precision_name
from vlarmor.workflow.entry_point import cli_context

_VIT, _CNN = "ViT-B-32", "RN50"
_ARCHITECTURES = [_VIT, _CNN, "ALBEF"]
_SUITES: dict[str, tuple[Callable[..., Iterator[Timing]], list[str]]] = {
    "startup": (baseline_timings.time_startup, []),
    "mining": (stage_timings.time_mining, []),
    "shards": (stage_timings.time_shards, [_VIT, "ALBEF"]),
    "report": (stage_timings.time_report, [_VIT]),
    "entry-points": (stage_timings.time_entry_points, [_VIT]),
    "reranking": (baseline_timings.time_reranking, ["ALBEF"]),
    "scoring": (stage_timings.time_scoring, ["ALBEF"]),
    "retrieval": (baseline_timings.time_retrieval, [_VIT, _CNN, "SigLIP"]),
    "word-search": (baseline_timings.time_word_search, [_VIT, "ALBEF", "SigLIP"]),
    "pgd": (baseline_timings.time_pgd, _ARCHITECTURES),
    "generation": (baseline_timings.time_generation_overhead, _ARCHITECTURES),
    "clean-training": (baseline_timings.time_clean_training, [_VIT, _CNN]),
    "hardening": (stage_timings.time_hardening, [*_ARCHITECTURES, "SigLIP", "BLIP"]),
    "attacks": (baseline_timings.time_attacks, _ARCHITECTURES),
}
"""Each suite's function and default models. A suite with no default models takes no model."""


def main() -> None:
    """Run the selected suites and print one Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference_directory", type=Path, help="a copy of the public SA-AET code")
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--only", nargs="+", choices=_SUITES, metavar="SUITE", help=", ".join(_SUITES))
    parser.add_argument("--models", nargs="+", help="ALBEF, BLIP, SigLIP or open_clip architectures")
    arguments = parser.parse_args()
    device = torch.cuda.get_device_name(DEVICE) if DEVICE.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    precision = get_precision_name("auto", DEVICE)
    print(f"{platform.machine()}, {device}, torch {torch.__version__}, vlarmor in {precision}\n")
    print_header("Model", "Workload", "Seconds", "Baseline", "Baseline seconds", "Speedup")
    with tempfile.TemporaryDirectory() as directory:
        context = BenchmarkContext.load(arguments.train, arguments.test, arguments.reference_directory, Path(directory))
        for suite, (run_suite, default_models) in _SUITES.items():
            if arguments.only and suite not in arguments.only:
                continue
            for name in (arguments.models or default_models) if default_models else [""]:
                with use_empty_cache():
                    for timing in run_suite(context, context.build_model(name)) if name else run_suite(context):
                        print_row(name, *timing.format_cells())


if __name__ == "__main__":
    with cli_context():
        main()
