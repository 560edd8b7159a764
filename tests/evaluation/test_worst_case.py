import numpy as np
import pytest

from support import write_annotations
from vlarmor.attacks import Attack
from vlarmor.attacks.objectives.margin import _GalleryNegatives
from vlarmor.attacks.state import AttackState
from vlarmor.data import ShardSet
from vlarmor.demo.dataset import load_scenes
from vlarmor.evaluation import RetrievalEvaluator
from vlarmor.evaluation.retrieval_set import split_clean_and_adversarial
from vlarmor.evaluation.settings import EvaluateSettings
from vlarmor.evaluation.worst_case import WorstCase, iter_suite_attacks
from vlarmor.models import load_model
from vlarmor.runtime.errors import VlarmorError
from vlarmor.workflow import measure

GALLERY = load_scenes("test").take_first(10)


@pytest.mark.parametrize(("family", "modality"), [("clip", "image"), ("clip", "text"), ("albef", "both")])
@pytest.mark.parametrize("direction", ["tr", "ir"])
def test_margin_attack_increases_ranks_in_its_direction(
    get_model_spec, make_attack_settings, family, modality, direction
):
    model = load_model(get_model_spec(family))
    attack = Attack(model, make_attack_settings(f"margin-{direction}", modality=modality), GALLERY)
    clean, attacked = split_clean_and_adversarial(attack(GALLERY))
    clean_ranks = RetrievalEvaluator(model).rank_set(clean)
    attacked_ranks = RetrievalEvaluator(model).rank_in_clean_gallery(attacked, clean)[1]
    assert np.mean(getattr(attacked_ranks, direction)) > np.mean(getattr(clean_ranks, direction))


def test_margin_attack_rejects_gallery_without_negatives(clip, make_attack_settings):
    with pytest.raises(VlarmorError, match="two images at least"):
        Attack(clip, make_attack_settings("margin-tr", modality="image"), GALLERY.take_first(1))(GALLERY.take_first(1))


def test_margin_attack_excludes_true_matches_from_negatives(clip, make_attack_settings, make_pairs):
    gallery = make_pairs((0, ["A dog."]), (1, ["a dog"]), (2, ["a cat"]), (0, ["a pet"]))
    attack = Attack(clip, make_attack_settings("margin-tr", modality="image"), gallery)
    negatives = _GalleryNegatives(AttackState(attack.prepare(), gallery.take_first(1)))
    assert negatives.is_negative_text.tolist() == negatives.is_negative_image.tolist() == [[False, False, True, False]]
    assert negatives.shared_caption_indices == [0] and len(attack(gallery)) == 4


def test_worst_case_attacks_only_remaining_hits_and_ranks_never_decrease(color_histogram_spec, make_attack_settings):
    model, attacked_names = load_model(color_histogram_spec), []
    clean, _ = split_clean_and_adversarial(Attack(model, make_attack_settings("none"))(GALLERY))
    worst_case = WorstCase(RetrievalEvaluator(model), clean, depth=1)

    def run_attack(settings, pairs):
        attacked_names.append(pairs.names)
        return Attack(model, settings, GALLERY)(pairs)

    for eps in ("2/255", "8/255", "40/255", "1/255"):
        previous = worst_case.ranks
        worst_case.run_attack(make_attack_settings("margin-tr", eps=eps, modality="image"), GALLERY, run_attack)
        hit_names = [name for name, rank in zip(GALLERY.names, previous.tr, strict=True) if rank == 0]
        assert attacked_names[-1] == hit_names or (not hit_names and worst_case.members[-1].images == 0)
        assert all(map(int.__ge__, worst_case.ranks.tr + worst_case.ranks.ir, previous.tr + previous.ir))
    assert worst_case.members[0].tr > 50 and worst_case.members[-1].tr == 0


def test_iter_suite_attacks_omits_margin_attacks_and_ignores_weakening_settings(make_attack_settings):
    recipe_attack = make_attack_settings("sga", cfsa={"tau": 0.9}, step_size=0.001)
    settings = EvaluateSettings(suite=["margin-ir", "sam-aet+cfsa", "bert-attack"])
    (attack,) = iter_suite_attacks(settings, recipe_attack, "image")
    assert (attack.name, attack.cfsa.tau, attack.step_size) == ("sam-aet+cfsa", -1, None)


def test_worst_case_preserves_meaning_keep(get_model_spec, tmp_path):
    attack = {"name": "bert-attack", "masked_lm": "missing/model", "meaning": {"keep": True, "synonyms": "scenes"}}
    data = write_annotations(tmp_path / "data", GALLERY.take_first(2))
    overrides = ["evaluate={suite: [margin-ir, sep-attack], steps: [1], attackers: [word]}"]
    results = measure(get_model_spec("clip"), data, tmp_path / "run", attack, overrides=overrides)
    manifests = [ShardSet(path.parent).manifest for path in (tmp_path / "run").rglob("manifest.json")]
    assert len(manifests) > 1 and all(manifest.is_meaning_preserved for manifest in manifests)
    assert [trial.attack for trial in results.trials if not trial.may_falsify_captions] == ["bert-attack", "worst-case"]
    assert any("meaning.keep is set" in note for note in results.notes)
