import pytest
import torch

from vlarmor.data.word_spans import find_word_spans
from vlarmor.models import load_model
from vlarmor.models.saliency import compute_word_saliency


def test_compute_word_saliency_sums_token_gradients_and_excludes_padding(get_model_spec):
    model, caption = load_model(get_model_spec("siglip")), "red dog runs"
    direction, token_vectors = model.encode_texts(["star"]).embedding, []
    table = model.network.text_model.embeddings.token_embedding
    with table.register_forward_hook(lambda _, inputs, vectors: token_vectors.append(vectors.requires_grad_())):
        score = (model.encode_texts([caption]).embedding * direction).sum()
    norms = torch.autograd.grad(score, token_vectors[0])[0][0].norm(dim=-1)
    ends = [len(model.tokenizer.tokenize(caption[:end])) for _, end in find_word_spans(caption)]
    expected = [float(word_norms.sum()) for word_norms in norms.tensor_split(ends)[:-1]]
    actual = compute_word_saliency(model, [caption], direction, [find_word_spans(caption)])
    assert actual == [pytest.approx(expected, rel=1e-3)]
