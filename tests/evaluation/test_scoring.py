import copy
import io
from pathlib import Path

import pytest
import torch
from PIL import Image

from support import write_annotations
from vlarmor.attacks import Attack, write_shards
from vlarmor.data.images import open_image
from vlarmor.data.pairs import EmbeddedImage, Pairs
from vlarmor.demo.dataset import load_scenes
from vlarmor.evaluation import RetrievalEvaluator, aggregate_trials
from vlarmor.evaluation.retrieval_set import split_clean_and_adversarial
from vlarmor.evaluation.thresholds import find_threshold_violations
from vlarmor.models import embeddings, export_model, load_model
from vlarmor.runtime.errors import VlarmorError
from vlarmor.workflow import evaluate, generate, harden, measure

TRAIN, GALLERY = load_scenes("train").take_first(4), load_scenes("test").take_first(12)
FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "formats" / "1"


def make_modified_copies(pairs):
    """Return the images of `pairs`, resized and with new names and captions."""

    def encode_resized(image):
        open_image(image).resize((128, 96), Image.Resampling.BICUBIC).save(buffer := io.BytesIO(), "PNG")
        return EmbeddedImage(buffer.getvalue())

    items = ((f"copy-{index}.png", encode_resized(image), [f"red {index}"]) for index, image in enumerate(pairs.images))
    return Pairs.from_items("copies", items)


def test_constant_model_has_zero_recall(albef, control_shards):
    model = copy.deepcopy(albef)
    for layer in (model.vision_proj, model.text_proj, model.itm_head):
        layer.weight.zero_()
    rows = aggregate_trials([RetrievalEvaluator(model).run_trial(control_shards, "before", "transfer")]).rows
    assert {(row.clean_recall, row.asr) for row in rows} == {(0, None)}


def test_run_trial_rejects_non_finite_scores(albef, control_shards):
    model = copy.deepcopy(albef)
    model.text_proj.bias.fill_(torch.nan)
    with pytest.raises(VlarmorError, match="not finite"):
        RetrievalEvaluator(model).run_trial(control_shards)


def test_identity_attack_has_zero_asr_on_different_canvas(control_trial):
    assert control_trial.clean == control_trial.attacked
    assert {row.asr for row in aggregate_trials([control_trial]).rows if row.k == 10} == {0}


def test_rank_in_clean_gallery_equals_rank_if_all_pairs_are_attacked(albef, make_attack_settings):
    samples = Attack(albef, make_attack_settings("sep-attack"))(GALLERY.take_first(5))
    clean, attacked = split_clean_and_adversarial(samples)
    evaluator = RetrievalEvaluator(albef)
    assert evaluator.rank_in_clean_gallery(attacked, clean)[0] == evaluator.rank_set(attacked)
    assert evaluator.rank_in_clean_gallery(clean, clean) == [evaluator.rank_set(clean)] * 2


def test_run_trial_encodes_shared_clean_pairs_once(
    clip, albef, make_attack_settings, control_shards, tmp_path, monkeypatch
):
    noise_shards = write_shards(Attack(albef, make_attack_settings("noise")), GALLERY, tmp_path, 5)
    monkeypatch.setenv("VLARMOR_CACHE", str(tmp_path / ".cache"))
    counts, encode_images, encode_captions = [], embeddings.encode_image_batches, embeddings.encode_captions
    monkeypatch.setattr(
        embeddings, "encode_image_batches", lambda *args: counts.append(len(args[2])) or encode_images(*args)
    )
    monkeypatch.setattr(
        embeddings, "encode_captions", lambda *args: counts.append(len(args[1])) or encode_captions(*args)
    )
    for shards in (control_shards, noise_shards):
        RetrievalEvaluator(clip).run_trial(shards, "before", "transfer")
    assert counts == [12, 60, 12]


def test_run_trial_ignores_cache_after_model_code_changes(color_histogram_spec, control_shards, monkeypatch):
    model = load_model(color_histogram_spec)
    original_ranks, embed_texts = RetrievalEvaluator(model).run_trial(control_shards).clean, model.embed_texts
    monkeypatch.setattr(
        model, "embed_texts", lambda captions, layers: embed_texts([caption[:9] for caption in captions], layers)
    )
    assert RetrievalEvaluator(model).run_trial(control_shards).clean != original_ranks


def test_setting_is_replay_for_ancestors_and_descendants(lineage_specs, generate_margin_shards, clip, tmp_path):
    base, _, grandchild = lineage_specs
    base_shards = generate_margin_shards(base, tmp_path / "base")
    grandchild_shards = generate_margin_shards(grandchild, tmp_path / "grandchild")
    assert [trial.setting for trial in evaluate([grandchild, clip], base_shards).trials] == ["replay", "transfer"]
    assert evaluate(base, grandchild_shards).trials[0].setting == "replay"


def test_setting_is_replay_for_same_weights_in_other_dtype_or_wrapper(get_model_spec, pairs, tmp_path):
    shards = generate(load_model(get_model_spec("clip"), precision="bf16"), pairs, tmp_path, "noise")
    ensemble_spec = f"ensemble:{get_model_spec('clip')}+{get_model_spec('siglip')}"
    trials = evaluate([get_model_spec("clip"), ensemble_spec], shards).trials
    assert [trial.setting for trial in trials] == ["replay", "replay"]


def test_hardening_and_export_preserve_training_images_and_lineage(lineage_specs, tmp_path):
    child, grandchild = map(load_model, lineage_specs[1:])
    exported = load_model(export_model(grandchild, tmp_path / "copy"))
    for key in ("trained_on", "lineage", "trained_against"):
        assert set(child.record[key]) < set(grandchild.record[key]) == set(exported.record[key])


def test_training_image_count_includes_renamed_resized_and_recaptioned_copies(lineage_specs, tmp_path):
    data = write_annotations(tmp_path / "data", make_modified_copies(TRAIN))
    attack = {"name": "margin-tr", "eps": "10/255", "steps": 4, "modality": "image"}
    results = measure(lineage_specs[2], data, tmp_path / "run", attack, overrides=["evaluate.suite=[]"])
    assert any("trained on 4 of the 4 images" in note for note in results.notes)
    assert any("unseen images is unknown" in reason for reason in find_threshold_violations(results, None, 0))
    assert evaluate(lineage_specs[2], tmp_path / "run" / "shards" / "test-after").trials[0].training_image_count == 4


def test_training_image_count_includes_cropped_copies(clip, get_model_spec, tmp_path):
    non_square_pairs = make_modified_copies(TRAIN)
    resized_shards = generate(get_model_spec("siglip"), non_square_pairs, tmp_path / "resized", "noise")
    hardened = harden(clip, resized_shards, tmp_path / "model")
    cropped_shards = generate(clip, non_square_pairs, tmp_path / "cropped", "none")
    assert evaluate(hardened, cropped_shards).trials[0].training_image_count == 4


def test_training_image_count_supports_version_1_export():
    model = f"python:color_histogram_model:build_color_histogram_model@{FORMAT_1_DIRECTORY / 'model'}"
    assert evaluate(model, FORMAT_1_DIRECTORY / "shards").trials[0].training_image_count == 3


def test_harden_rejects_validation_copies_of_training_images(color_histogram_spec, tmp_path):
    copies = make_modified_copies(TRAIN.take_first(1))
    with pytest.raises(VlarmorError, match=r"copy-0\.png is also in the shards"):
        harden(color_histogram_spec, FORMAT_1_DIRECTORY / "shards", tmp_path, {"method": "stored"}, val=copies)
