import torch

from vlarmor.attacks.negatives.pool import compute_semantic_projection


def test_semantic_projection_keeps_span_and_removes_shared_direction():
    shared, first, second, orthogonal = torch.eye(4)
    corpus = torch.stack([5 * shared + sign * axis for sign in (1, -1) for axis in (first, second)])
    projected = torch.eye(4) @ compute_semantic_projection(corpus)
    torch.testing.assert_close(projected, torch.stack([0 * shared, first, second, 0 * orthogonal]))
