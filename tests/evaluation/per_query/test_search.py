from dataclasses import replace

import pytest
import torch

from vlarmor.attacks import Attack
from vlarmor.data.threat_model import is_within_word_budget
from vlarmor.demo.dataset import load_scenes
from vlarmor.evaluation import RetrievalEvaluator
from vlarmor.evaluation.corruptions import build_corruptions
from vlarmor.evaluation.per_query import search as search_module
from vlarmor.evaluation.per_query.image_search import ImageSearch
from vlarmor.evaluation.per_query.schedule import SearchPlan
from vlarmor.evaluation.per_query.search import GallerySearch, read_part
from vlarmor.evaluation.retrieval_set import split_clean_and_adversarial
from vlarmor.models import load_model

PLAN = SearchPlan(("image", "text", "joint", "word"), True, ("tr", "ir"), (2, 3), 4, 1, 0)
IMAGE_PLAN = replace(PLAN, attackers=("image",))


@pytest.fixture
def build_search(make_attack_settings):
    def build(model, pairs, precision="fp32", corruption=None, **overrides):
        clean, _ = split_clean_and_adversarial(Attack(model, "none")(pairs))
        settings = make_attack_settings(meaning={"synonyms": "scenes"}, **overrides)
        return GallerySearch(RetrievalEvaluator(model, cached=False), clean, settings, 6, precision, corruption)

    return build


def rank_witness(search, witness, images):
    """Rank the stored `witness` with the evaluator, which shares no scoring code with the search."""
    clean, is_image_query = search.clean, witness.direction == "tr"
    image_index = witness.index if is_image_query else clean.caption_to_image[witness.index]
    first_caption, captions = clean.caption_to_image.index(image_index), list(clean.captions)
    start = first_caption if is_image_query else witness.index
    for index, caption in enumerate(witness.captions, start):
        assert is_within_word_budget(captions[index], caption, 1)
        captions[index] = caption
    pixels = images[witness.image] if witness.image else clean.load_image(image_index)
    assert (pixels.int() - clean.load_image(image_index)).abs().max() <= 255 * search.attack.eps + 1e-6
    attacked = replace(
        clean,
        load_image=lambda index: pixels if index == image_index else clean.load_image(index),
        digest=str(witness),
        captions=captions,
    )
    attacked = search.corruption(attacked) if search.corruption else attacked
    return getattr(search.evaluator.rank_set(attacked), witness.direction)[witness.index]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("clip", {}),
        ("clip", {"precision": "bf16"}),
        ("clip", {"corruption": build_corruptions([50], [])[0]}),
        ("clip", {"corruption": build_corruptions([], [0.5])[0]}),
        ("albef", {}),
        ("albef", {"precision": "bf16"}),
    ],
)
def test_stored_witnesses_are_within_budget_and_have_their_ranks(
    get_model_spec, build_search, make_pairs, tmp_path, family, options
):
    model = load_model(get_model_spec(family))
    model.rerank_depth = 4
    captions = ["red star", "blue bar"], ["green circle"], ["Red star."], ["white square"], ["yellow bar", "blue star"]
    search = build_search(
        model, make_pairs(*zip([0, 1, 2, 3, 4], captions, strict=True), (1, ["black bar"])), **options
    )
    result = search.run(replace(PLAN, depth=5), tmp_path)
    (part, images), (clean_part,) = read_part(result.paths[0]), result.parts
    for attacker in ("clean", "text", "word"):
        ranks = [witness.rank for witness in part.witnesses[attacker]]
        assert ranks == [rank_witness(search, witness, images) for witness in part.witnesses[attacker]]
    assert sum(ranks) > sum(witness.rank for witness in clean_part.witnesses["clean"])


def test_each_pass_and_each_wider_attacker_breaks_more_queries(color_histogram_spec, build_search, tmp_path):
    search = build_search(load_model(color_histogram_spec), load_scenes("test").take_first(16), eps="5/255")
    result = search.run(replace(PLAN, steps=(2,)), tmp_path)
    image, text, joint, word = (result.get_ranks(name).ir.count(0) for name in PLAN.attackers)
    assert word <= joint < min(image, text) and max(image, text) < result.get_ranks("clean").ir.count(0)
    members = result.list_members("image")
    assert members[-1].ir == 100 * image / 80 and [member.steps for member in members] == [1, 2, 1]
    assert members[-1].ir < members[0].ir


def test_search_stops_at_the_step_that_breaks_a_query(color_histogram_spec, build_search, tmp_path, monkeypatch):
    image_counts, evaluate = [], ImageSearch._evaluate

    def count_images(self, table, runs, *arguments):
        image_counts.append(len(runs))
        return evaluate(self, table, runs, *arguments)

    monkeypatch.setattr(ImageSearch, "_evaluate", count_images)
    search = build_search(load_model(color_histogram_spec), load_scenes("test").take_first(8), eps="40/255")
    ranks = search.run(replace(IMAGE_PLAN, steps=(300,)), tmp_path).get_ranks("image")
    assert min(ranks.tr + ranks.ir) > 0 and sum(image_counts) < 8 * 20


def test_search_resumes_stored_parts_and_replaces_damaged_ones(clip, build_search, tmp_path, monkeypatch, capsys):
    search = build_search(clip, load_scenes("test").take_first(6), batch_size=1)
    first, searched, search_images = search.run(IMAGE_PLAN, tmp_path), [], search_module.search_images

    def record_range(plan, gallery, indices, *arguments):
        searched.append(indices)
        return search_images(plan, gallery, indices, *arguments)

    monkeypatch.setattr(search_module, "search_images", record_range)
    first.paths[1].write_bytes(first.paths[1].read_bytes()[:-9] + b"corrupted")
    assert search.run(IMAGE_PLAN, tmp_path).parts == first.parts and searched == [range(4, 6)]
    assert "is damaged" in capsys.readouterr().err
    assert search.run(replace(IMAGE_PLAN, seed=1), tmp_path).paths != first.paths


@pytest.mark.parametrize("corruption", build_corruptions([50], [0.5]), ids=lambda corruption: corruption.label)
def test_differentiable_corruption_has_exact_values_and_a_gradient(corruption):
    image = torch.randint(256, (3, 16, 24), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    output = corruption.apply_differentiably(pixels := (image[None] / 255).requires_grad_())
    assert torch.equal(output[0], corruption._transform_tensor(image) / 255)
    assert torch.autograd.grad(output.sum(), pixels)[0].mean() == pytest.approx(1, abs=0.05)
