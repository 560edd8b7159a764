"""The model interface that attacks, training and evaluation rely on, for every family."""

import copy

import pytest
import torch
from tiny_models import FAMILIES
from torch.testing import assert_close

from vlarmor.models import Encoded, export_model, hash_weights, load_model, read_record
from vlarmor.runtime.errors import VlarmorError

CAPTIONS = ["a dog", "Two cats sleep on a mat.", "", "naïve 猫 " + "very " * 100]
parametrize_families = pytest.mark.parametrize("family", FAMILIES)
parametrize_fusion_families = pytest.mark.parametrize("family", ["albef", "tcl", "blip"])


@pytest.fixture
def model(family, get_model_spec):
    return load_model(get_model_spec(family), "cpu")


@parametrize_families
def test_embeddings_are_distinct_unit_vectors_independent_of_batch(model, rgb_images):
    for encode, inputs in (model.encode_images, model.preprocess.canvas(rgb_images)), (model.encode_texts, CAPTIONS):
        batch = encode(inputs).embedding
        assert_close(batch.norm(dim=1), torch.ones(4))
        assert_close(torch.cat([encode(inputs[i : i + 1]).embedding for i in range(4)]), batch, atol=1e-5, rtol=0)
        assert torch.pdist(batch).min() > 0.05


@parametrize_families
def test_hidden_states_are_sequences_and_do_not_change_embedding(model, rgb_images):
    for encode, inputs in (model.encode_images, model.preprocess.canvas(rgb_images)), (model.encode_texts, CAPTIONS):
        without_layers, with_layers = encode(inputs), encode(inputs, layers=True)
        assert without_layers.layers == ()
        assert {(layer.ndim, len(layer)) for layer in with_layers.layers} == {(3, 4)}
        assert_close(with_layers.embedding, without_layers.embedding)
    assert {layer.shape[:2] for layer in with_layers.layers} == {with_layers.mask.shape}
    counts = with_layers.mask.sum(1)
    assert 0 < counts[2] < counts[0] < counts[1] < counts[3]
    assert torch.equal(with_layers.mask, torch.arange(with_layers.mask.shape[1]) < counts[:, None])


@parametrize_families
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_encode_images_is_differentiable_through_resizing(family, get_model_spec, precision):
    model = load_model(get_model_spec(family), "cpu", precision)
    pixels = torch.rand(2, 3, 56, 56, generator=torch.Generator().manual_seed(0)).requires_grad_()
    cosine = model.encode_images(pixels).embedding @ model.encode_texts(CAPTIONS[:2]).embedding.T
    (pixel_gradient,) = torch.autograd.grad(cosine.trace(), pixels)
    assert cosine.dtype == torch.float32
    assert pixel_gradient.isfinite().all()
    assert (pixel_gradient != 0).float().mean() > 0.9


@parametrize_families
def test_weight_gradients_under_autocast_are_as_accurate_as_default_kernels(model, rgb_images, monkeypatch):
    trainable_model, pixels = copy.deepcopy(model).requires_grad_(True), model.preprocess.canvas(rgb_images)

    def compute_gradient(bf16):
        trainable_model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, bf16):
            cosine = (
                trainable_model.encode_images(pixels).embedding @ trainable_model.encode_texts(CAPTIONS).embedding.T
            )
        cosine.sum().backward()
        return torch.cat([weight.grad.flatten() for weight in trainable_model.parameters() if weight.grad is not None])

    exact, fast_gradient = compute_gradient(False), compute_gradient(True)
    monkeypatch.setattr("vlarmor.models.cpu_kernels._KERNELS", {})
    assert (fast_gradient - exact).norm() < 2 * (compute_gradient(True) - exact).norm()


@parametrize_families
def test_trained_copy_exports_and_reloads(model, family, rgb_images, tmp_path):
    original_hash, trainable_model = hash_weights(model), copy.deepcopy(model).requires_grad_(True).train()
    pixels, optimizer, losses = (
        model.preprocess.canvas(rgb_images),
        torch.optim.Adam(trainable_model.parameters(), 1e-4),
        [],
    )
    for _ in range(3):
        cosine = trainable_model.encode_images(pixels).embedding @ trainable_model.encode_texts(CAPTIONS).embedding.T
        loss = torch.nn.functional.cross_entropy(trainable_model.logit_scale() * cosine, torch.arange(4))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    assert hash_weights(model) == original_hash
    assert trainable_model.logit_scale().shape == ()
    assert family == "custom" or trainable_model.logit_scale() != model.logit_scale()

    reloaded = load_model(export_model(trainable_model.eval(), tmp_path / "out", {"note": "hello"}), "cpu")
    assert hash_weights(reloaded) == hash_weights(trainable_model) != original_hash
    assert reloaded.preprocess == model.preprocess
    assert_close(reloaded.encode_images(pixels).embedding, trainable_model.encode_images(pixels).embedding)
    assert_close(reloaded.encode_texts(CAPTIONS).embedding, trainable_model.encode_texts(CAPTIONS).embedding)
    record = {"format_version": 1, "family": model.family, "base_model": model.name, "note": "hello"}
    assert record.items() <= read_record(tmp_path / "out").items()


@parametrize_fusion_families
def test_batched_fuse_equals_pairwise_fuse(model, rgb_images):
    images = model.encode_images(model.preprocess.canvas(rgb_images))
    texts = [model.encode_texts([caption]) for caption in CAPTIONS]
    for image_indices in [2, 0, 0, 3], [1, 1, 1, 1]:
        expected = torch.cat(
            [model.fuse(images[[i]], text).match_logits for i, text in zip(image_indices, texts, strict=True)]
        )
        assert_close(model.fuse(images, Encoded.cat(texts), torch.tensor(image_indices)).match_logits, expected)
    assert_close(model.fuse(images[[1]], Encoded.cat(texts), torch.zeros(4, dtype=torch.long)).match_logits, expected)


@parametrize_fusion_families
def test_fuse_in_bf16_is_accurate_and_differentiable(model):
    bf16_model, pixels = model.to_frozen(torch.bfloat16), torch.full((2, 3, 48, 48), 0.3, requires_grad=True)
    exact, approximate = (
        candidate.fuse(candidate.encode_images(pixels), candidate.encode_texts(CAPTIONS[:2])).match_logits
        for candidate in (model, bf16_model)
    )
    assert_close(approximate, exact, atol=0.1, rtol=0)
    assert torch.autograd.grad(approximate.sum(), pixels)[0].abs().sum() > 0


@pytest.mark.parametrize(("minimum", "maximum"), [(-2, 2), (-1, 1), (0, 255)])
def test_encode_images_rejects_pixels_outside_unit_interval(clip, minimum, maximum):
    with pytest.raises(VlarmorError, match=f"pixels range from {minimum} to {maximum}"):
        clip.encode_images(torch.linspace(minimum, maximum, 3 * 32 * 32).view(1, 3, 32, 32))
