import shutil

import pytest

from support import make_pairs_with_captions, write_annotations
from vlarmor.evaluation import aggregate_trials
from vlarmor.evaluation.reporting.attackers import list_attacker_rows
from vlarmor.evaluation.reporting.summary import format_summary
from vlarmor.evaluation.results import Ranks
from vlarmor.evaluation.thresholds import find_threshold_violations
from vlarmor.models import export_model, load_model
from vlarmor.runtime.errors import VlarmorError
from vlarmor.workflow import measure
from vlarmor.workflow.recipe import build_measure_recipe
from vlarmor.workflow.worst_case_stage import list_attackers

DATA = {"path": "scenes", "split": "test", "limit": 12}
ROWS = ["attacked-upload", "worst-case-image", "worst-case-text", "worst-case-joint", "worst-case"]


@pytest.fixture(scope="module")
def results(color_histogram_spec, masked_lm, tmp_path_factory):
    attack = {"name": "margin-ir", "eps": "4/255", "steps": 1, "masked_lm": masked_lm}
    overrides = ["evaluate={steps: [2], edits: 6, depth: 1, jpeg: [90], attackers: [image, upload, text, joint, word]}"]
    return measure(color_histogram_spec, DATA, tmp_path_factory.mktemp("run"), attack, overrides=overrides)


@pytest.mark.parametrize(
    ("attack", "expected"),
    [
        ({}, ["image", "upload", "text", "joint", "word", "spam"]),
        ({"name": "pgd"}, ["image", "upload", "text", "joint", "spam"]),
        ({"text_edit": "typo"}, ["image", "upload", "text", "joint", "spam"]),
        ({"modality": "image"}, ["image", "upload", "spam"]),
        ({"modality": "text"}, ["text", "word"]),
        ({"name": "none"}, []),
    ],
)
def test_default_attackers_follow_the_attack(attack, expected):
    assert list_attackers(build_measure_recipe("siglip", DATA, "out", attack, None, [])) == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["attack.modality=image", "evaluate.attackers=[joint]"], "excludes joint"),
        (["attack.meaning.synonyms=missing.txt"], "attack.meaning.synonyms: missing.txt"),
        (["attack.spam.queries=missing.txt"], "attack.spam.queries: missing.txt"),
        (["evaluate={suite: [], attackers: [text]}"], "disables the worst case"),
        (["evaluate.suite=[spam]"], "list `spam` in attackers"),
    ],
)
def test_invalid_attacker_settings_fail_before_any_output(tmp_path, overrides, message):
    with pytest.raises(VlarmorError, match=message):
        measure("siglip", DATA, tmp_path / "run", overrides=overrides)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("variant", [None, "JPEG 90"])
def test_each_row_is_at_most_as_robust_as_those_it_includes(results, variant):
    trials = {trial.attack: trial for trial in results.trials if trial.variant == variant and trial.depth}
    assert list(trials) == ROWS
    upload, image, text, joint, word = (
        {*(i for i, rank in enumerate(trials[row].attacked.ir) if not rank)} for row in ROWS
    )
    assert word <= joint <= image & text and image <= upload and len(joint) < len(upload)
    assert [row for row in ROWS if trials[row].may_falsify_captions] == ["worst-case"]


def test_threshold_and_summary_use_the_joint_row(results):
    def set_hit_count(trial):
        count = 6 if trial.attack == "worst-case-joint" else 0
        return trial.model_copy(
            update={
                "attacked": Ranks(tr=[0] * count + [1] * (12 - count), ir=[0] * 5 * count + [1] * (60 - 5 * count)),
                "noise": None,
            }
        )

    edited = aggregate_trials(list(map(set_hit_count, results.trials)))
    assert [len(find_threshold_violations(edited, threshold, None)) for threshold in (50, 51)] == [0, 1]
    assert "a typo or a synonym (worst-case-joint), R@1 is 50.0 / 50.0" in format_summary(edited)[1]
    rows = list_attacker_rows(edited)
    assert [row.name for row in rows if "A miss may be correct" in row.description] == ["Image and any word"]
    assert len(rows) == 6


def test_measure_adds_each_measurement_once_to_the_card_of_an_export(color_histogram_spec, tmp_path):
    spec = export_model(load_model(color_histogram_spec), tmp_path / "model")
    for limit in (4, 5, 4):
        overrides = ["evaluate={steps: [1], attackers: [image]}"]
        measure(spec, DATA | {"limit": limit}, tmp_path / "run", "noise", overrides=overrides)
        shutil.rmtree(tmp_path / "run")
    card = (tmp_path / "model" / "README.md").read_text()
    assert (card.count("### 4 images"), card.count("### 5 images"), card.count("May change")) == (1, 1, 2)
    assert "Nothing has been measured" not in card


def test_measure_counts_captions_that_no_edit_can_change(get_model_spec, tmp_path):
    captions = ["犬が走る"], ["a red star"], ["it is", "word " * 300]
    data = write_annotations(tmp_path / "data", make_pairs_with_captions(*captions))
    results = measure(get_model_spec("clip"), data, tmp_path / "run", "noise", overrides=["evaluate.attackers=[text]"])
    assert any(note.startswith("2 of the 4 captions have no word") for note in results.notes)
