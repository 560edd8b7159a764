import pytest
import torch
import transformers

from support import write_judge
from vlarmor.attacks import Attack
from vlarmor.attacks.text.entailment import EntailmentConstraint
from vlarmor.runtime.errors import VlarmorError


def load_constraint(name):
    return EntailmentConstraint(name, 0.5, torch.device("cpu"), torch.float32)


def list_edited_captions(samples):
    return [
        (clean, adversarial)
        for sample in samples
        for clean, adversarial in zip(sample.captions, sample.adversarial_captions, strict=True)
        if clean != adversarial
    ]


def test_compute_probabilities_uses_clean_caption_as_premise_and_finds_label_by_name(tmp_path):
    judge = write_judge(tmp_path, ("NEUTRAL", "CONTRADICTION", "ENTAILMENT"))
    pairs = [("a much longer dog runs", "a cat"), ("a dog", "a cat"), ("a cat", "a dog")]
    pipeline = transformers.pipeline("text-classification", judge, top_k=None, device="cpu")
    predictions = [pipeline({"text": clean, "text_pair": adversarial}) for clean, adversarial in pairs]
    expected = [entry["score"] for prediction in predictions for entry in prediction if entry["label"] == "ENTAILMENT"]
    assert load_constraint(judge).compute_probabilities(pairs) == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("name", ["bert-attack", "sam-aet+cfsa", "sam-aet-fast"])
def test_every_substitution_satisfies_constraint(name, albef, make_attack_settings, judge, pairs, pool):
    meaning = {"keep": True, "synonyms": "scenes"}
    unjudged = list_edited_captions(Attack(albef, make_attack_settings(name, meaning=meaning), pool, "fp32")(pairs))
    compute_probabilities = load_constraint(judge).compute_probabilities
    scores = sorted(compute_probabilities(unjudged))
    meaning |= {"judge": judge, "threshold": (threshold := (scores[0] + scores[-1]) / 2)}
    judged = list_edited_captions(Attack(albef, make_attack_settings(name, meaning=meaning), pool, "fp32")(pairs))
    assert min(compute_probabilities(judged)) >= threshold > scores[0]


def test_constructor_rejects_classifier_without_entailment_label(tmp_path):
    with pytest.raises(VlarmorError, match="negative, positive, and no `entailment`"):
        load_constraint(write_judge(tmp_path, ("negative", "positive")))
