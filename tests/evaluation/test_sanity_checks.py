"""Each sanity check, on a model that is constructed to fail it."""

import pytest
import torch
from color_histogram_model import ColourCounter

from support import write_annotations
from vlarmor.attacks import Attack, write_shards
from vlarmor.demo.dataset import load_scenes
from vlarmor.evaluation import RetrievalEvaluator, aggregate_trials
from vlarmor.evaluation.reporting.summary import format_summary
from vlarmor.evaluation.thresholds import find_threshold_violations
from vlarmor.models import load_model
from vlarmor.workflow import measure, run
from vlarmor.workflow.recipe import HardenRecipe

GALLERY = load_scenes("test").take_first(24)


class Rounding(ColourCounter):
    """Quantizes its input, so its gradient is zero."""

    def embed_images(self, pixels, layers):
        return super().embed_images((pixels * 255).round() / 255, layers)


class Detached(ColourCounter):
    """Has no gradient."""

    def embed_images(self, pixels, layers):
        return super().embed_images(pixels.detach(), layers)


class Singular(ColourCounter):
    """Has a NaN gradient."""

    def embed_images(self, pixels, layers):
        return super().embed_images(pixels + (0 * pixels).sqrt(), layers)


class NondeterministicModel(ColourCounter):
    """Has nondeterministic outputs."""

    def embed_images(self, pixels, layers):
        return super().embed_images(pixels + 0.01 * torch.randn_like(pixels), layers)


class NegatedGradientModel(ColourCounter):
    """Has a negated gradient."""

    def embed_images(self, pixels, layers):
        return super().embed_images(2 * pixels.detach() - pixels, layers)


class ConstantModel(ColourCounter):
    """Has almost constant outputs."""

    def embed_images(self, pixels, layers):
        return super().embed_images(0.5 + 1e-9 * pixels, layers)


def measure_model(class_name, output_directory):
    data = {"path": "scenes", "split": "test", "limit": len(GALLERY)}
    recipe = HardenRecipe(
        output=str(output_directory),
        model=f"python:{__file__}:{class_name}",
        data={"train": data, "test": data},
        attack={"name": "margin-tr", "eps": "10/255", "steps": 4, "modality": "image"},
        train=None,
        evaluate={"suite": [], "examples": 0},
    )
    return run(recipe)


def test_model_without_defects_has_no_findings(tmp_path):
    assert measure_model("ColourCounter", tmp_path).findings == []


@pytest.mark.parametrize(
    ("class_name", "expected_kind"),
    [
        ("Rounding", "zero_gradients"),
        ("Detached", "broken_gradients"),
        ("Singular", "broken_gradients"),
        ("NondeterministicModel", "varying_outputs"),
        ("NegatedGradientModel", "no_better_than_noise"),
        ("ConstantModel", "collapsed"),
    ],
)
def test_defect_is_detected_and_reported_before_tables(class_name, expected_kind, tmp_path):
    results = measure_model(class_name, tmp_path)
    assert expected_kind in {finding.kind for finding in results.findings}
    html = (tmp_path / "report.html").read_text()
    assert html.index("cannot be trusted") < html.index("<b>Finding:</b>") < html.index("<table>")


@pytest.fixture(scope="module")
def attack_gallery(make_attack_settings, tmp_path_factory):
    def write_attacked_shards(model):
        attack = Attack(model, make_attack_settings("margin-tr", eps="10/255", steps=4, modality="image"), GALLERY)
        return write_shards(attack, GALLERY, tmp_path_factory.mktemp("attacked"), 99)

    return write_attacked_shards


def test_audit_detects_gradient_masking_by_transfer_and_reports_no_gain(color_histogram_spec, attack_gallery):
    base_model, masked_model = load_model(color_histogram_spec), NegatedGradientModel().eval().requires_grad_(False)
    base_shards, masked_shards = attack_gallery(base_model), attack_gallery(masked_model)
    trials = [
        RetrievalEvaluator(base_model).run_trial(base_shards, "before", "white_box"),
        RetrievalEvaluator(masked_model).run_trial(masked_shards, "after", "white_box"),
    ]
    assert "more robust" in format_summary(aggregate_trials(trials))[0]
    results = aggregate_trials([*trials, RetrievalEvaluator(masked_model).run_trial(base_shards, "after", "transfer")])
    assert [finding.kind for finding in results.findings] == ["transfer_beats_white_box"]
    assert "no gain" in format_summary(results)[0] and find_threshold_violations(results, 0, None)


def test_audit_reports_collapse_below_half_of_base_clean_recall(color_histogram_spec, attack_gallery):
    base_model, degraded_model = load_model(color_histogram_spec), load_model(color_histogram_spec)
    degraded_model.palette[:8] = degraded_model.palette[:8].roll(1, 0)
    shards = attack_gallery(base_model)
    results = aggregate_trials(
        [
            RetrievalEvaluator(base_model).run_trial(shards, "before", "replay"),
            RetrievalEvaluator(degraded_model).run_trial(shards, "after", "replay"),
        ]
    )
    assert [finding.text[:13] for finding in results.findings] == ["has collapsed"]


@pytest.mark.parametrize(("tau", "expected"), [(0.99, ["open for none"]), (-0.99, ["open for all"]), (-1, [])])
def test_audit_reports_gate_that_never_or_always_opens(
    clip, make_attack_settings, pairs, pool, tmp_path, tau, expected
):
    attack = Attack(clip, make_attack_settings(cfsa={"tau": tau}, modality="image", steps=1), pool)
    results = aggregate_trials([RetrievalEvaluator(clip).run_trial(write_shards(attack, pairs, tmp_path, 9))])
    texts = [finding.text for finding in results.findings if finding.kind == "stuck_gate"]
    assert len(texts) == len(expected) and all(fragment in text for fragment, text in zip(expected, texts, strict=True))


def test_audit_ignores_weak_attack_if_worst_case_is_strong(color_histogram_spec, tmp_path):
    data = write_annotations(tmp_path / "data", GALLERY)
    weak_attack = {"name": "pgd", "eps": "10/255", "step_size": 1e-6}
    results = measure(color_histogram_spec, data, tmp_path / "run", weak_attack, overrides=["evaluate.suite=[]"])
    assert [finding.kind for finding in results.findings] == ["no_better_than_noise"]
    suite = "evaluate={suite: [margin-tr], steps: [4]}"
    assert measure(color_histogram_spec, data, tmp_path / "run", weak_attack, overrides=[suite]).findings == []
