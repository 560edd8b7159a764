import torch

from vlarmor.attacks.objectives.hidden_state import compute_layer_similarity


def test_layer_similarity_skips_padding_and_uses_first_token_if_lengths_differ():
    clean = torch.tensor([[1.0, 0], [1, 0], [1, 0]]).expand(2, 3, 2)
    adversarial = torch.tensor([[1.0, 0], [0, 1], [-1, 0]]).expand(2, 3, 2)
    mask, clean_mask = torch.tensor([[1, 1, 0], [1, 1, 1]]).bool(), torch.tensor([[1, 1, 0], [1, 1, 0]]).bool()
    assert compute_layer_similarity([adversarial] * 2, [clean] * 2, mask, clean_mask).tolist() == [0.5, 1.0]
