import torch
from hypothesis import given
from hypothesis import strategies as st

from vlarmor.evaluation.ranking import EmbeddingSet, mask_all_attacked, mask_query_attacked, rank_queries


def test_rank_queries_counts_negatives_above_best_true_match():
    cosines = torch.tensor([[0.1, 0.8, 0.9, 0.2], [0.5, 0.4, 0.3, 0.45]])
    images = EmbeddingSet(cosines, torch.arange(2), torch.arange(2))
    (ranks,) = rank_queries(images, EmbeddingSet(torch.eye(4), torch.tensor([0, 0, 1, 1]), torch.arange(4)))
    assert (ranks.tr, ranks.ir) == ([1, 1], [1, 0, 1, 0])


@given(st.data())
def test_rank_queries_counts_distinct_negatives_including_ties(data):
    image_ids = data.draw(st.lists(st.integers(0, 3), min_size=1, max_size=5))
    image_count = len(image_ids)
    caption_to_image = sorted([*range(image_count), *data.draw(st.lists(st.integers(0, image_count - 1), max_size=3))])
    caption_count = len(caption_to_image)
    caption_ids = data.draw(st.lists(st.integers(0, 4), min_size=caption_count, max_size=caption_count))
    scores = torch.randint(4, (image_count, caption_count), generator=torch.manual_seed(data.draw(st.integers(0, 99))))
    true_pairs = set(zip((image_ids[index] for index in caption_to_image), caption_ids, strict=True))

    def compute_expected(matrix, query_ids, gallery_ids, is_match):
        for row, query in zip(matrix.tolist(), query_ids, strict=True):
            items = list(zip(row, gallery_ids, strict=True))
            best_score = max(score for score, item in items if is_match(query, item))
            yield len({item for score, item in items if score >= best_score and not is_match(query, item)})

    images = EmbeddingSet(scores.float(), torch.arange(image_count), torch.tensor(image_ids))
    texts = EmbeddingSet(torch.eye(caption_count), torch.tensor(caption_to_image), torch.tensor(caption_ids))
    (ranks,) = rank_queries(images, texts)
    assert ranks.tr == list(compute_expected(scores, image_ids, caption_ids, lambda a, b: (a, b) in true_pairs))
    assert ranks.ir == list(compute_expected(scores.T, caption_ids, image_ids, lambda a, b: (b, a) in true_pairs))


def test_gallery_masks_select_attacked_or_clean_negatives():
    clean, attacked = torch.eye(3), torch.tensor([[0.5, 0, 0], [0.9, 0.1, 0]])
    indices = torch.tensor([0, 1, 2, 0, 1])
    images, texts = (
        EmbeddingSet(torch.cat([clean, queries]), indices, indices, 3) for queries in (attacked, clean[:2])
    )
    rankings = rank_queries(images, texts, gallery_masks=(mask_all_attacked, mask_query_attacked))
    assert [ranks.ir for ranks in rankings] == [[1, 0], [0, 0]]
