"""The training losses and attack objectives of the methods in `methods.py`.

ZeRO-3 requires a loss function to call each encoder of the trained model equally often on every rank.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..models.base import Encoded, RetrievalModel
from ..training.losses import (
    PairLabels,
    all_gather_with_grad,
    compute_retrieval_losses,
    info_nce_loss,
    itm_loss,
    multi_positive_cross_entropy,
    squared_l2_distance,
)
from .batch import AdversarialBatch, ImageObjective

Losses = dict[str, Tensor]
_ALL_IMAGES = slice(None)
_FUSION_ANCHOR_WEIGHT = 0.05
"""The weight of the squared error of match logits, relative to that of squared distances between unit vectors."""


def _compute_image_losses(batch: AdversarialBatch, image: Encoded, indices: slice) -> Losses:
    """Return, per image, the memory bank's cross-entropy and the weighted distance from the reference embedding."""
    losses = {"bank": batch.candidates.compute_loss(image.embedding, indices, batch.context.logit_scale)}
    if batch.context.has_clean_images:
        distance = squared_l2_distance(image.embedding, batch.reference_embeddings[indices])
        losses["image_anchor"] = batch.settings.anchor * distance
    return losses


def _compute_caption_losses(batch: AdversarialBatch, text: Tensor) -> Losses:
    """Return the weighted distance of `text` from the reference embeddings, and the image bank's cross-entropy."""
    context, distance = batch.context, squared_l2_distance(text, batch.candidates.get_embeddings(batch.clean_captions))
    losses = {"text_anchor": batch.settings.anchor * distance.mean()}
    if batch.settings.image_bank and context.has_clean_images:
        image, labels = batch.reference_embeddings[batch.caption_to_image], batch.build_labels()
        losses["image_bank"] = context.image_bank.compute_loss(text, image, labels, context.logit_scale).mean()
    return losses


def compute_text_losses(batch: AdversarialBatch, model: RetrievalModel) -> Losses:
    """Return the caption terms of `compute_anchored_losses`, which need no pass through the trained image encoder."""
    return _compute_caption_losses(batch, batch.encode_caption_groups(model, batch.adversarial_captions).embedding)


def build_anchored_objective(batch: AdversarialBatch) -> ImageObjective:
    """Return the sum of the bank loss, the image anchor and, with a fusion encoder, the first caption's ITM loss."""
    model, text = batch.context.attack_model, None
    if (fusion_encoder := model.fusion_encoder) is not None:
        first_indices = map(batch.caption_to_image.index, range(len(batch.samples)))
        text = model.encode_texts([batch.adversarial_captions[index] for index in first_indices])

    def compute_objective(image: Encoded, indices: slice) -> Tensor:
        terms = list(_compute_image_losses(batch, image, indices).values())
        if fusion_encoder is not None and text is not None:
            terms.append(-F.log_softmax(fusion_encoder.fuse(image, text[indices]).match_logits, 1)[:, 1])
        return torch.stack(terms).sum(0)

    return compute_objective


def compute_anchored_losses(batch: AdversarialBatch, model: RetrievalModel) -> Losses:
    """Return the retrieval and bank losses of `model` on the adversarial pairs, and the anchors to the reference."""
    reference_model, logit_scale = batch.context.reference_model, batch.context.logit_scale
    anchor_weight, negatives = batch.settings.anchor, batch.select_fusion_negatives()
    labels = batch.build_labels(negatives)
    image = model.encode_images(batch.adversarial_pixels)
    text = batch.encode_caption_groups(model, batch.adversarial_captions + negatives)
    losses = {
        "contrastive": info_nce_loss(image.embedding, text.embedding, labels, logit_scale),
        **{name: loss.mean() for name, loss in _compute_image_losses(batch, image, _ALL_IMAGES).items()},
        **_compute_caption_losses(batch, text.embedding[: len(batch.clean_captions)]),
    }
    fusion_encoder, reference_fusion_encoder = model.fusion_encoder, reference_model.fusion_encoder
    if fusion_encoder is not None and reference_fusion_encoder is not None:
        losses["matching"], logits, image_indices, text_indices = itm_loss(
            fusion_encoder, image, text, labels.compute_positive_mask(), logit_scale
        )
        if batch.context.has_clean_images:
            reference_text = reference_model.encode_texts(batch.clean_captions + negatives)[text_indices]
            reference = reference_fusion_encoder.fuse(batch.reference_image, reference_text, image_indices)
            losses["fusion_anchor"] = anchor_weight * _FUSION_ANCHOR_WEIGHT * F.mse_loss(logits, reference.match_logits)
    return losses


def build_fare_objective(batch: AdversarialBatch) -> ImageObjective:
    """Return the squared distance from the reference model's features of the clean image, before normalization."""
    return lambda image, indices: squared_l2_distance(image.features, batch.reference_image.features[indices])


def compute_fare_losses(batch: AdversarialBatch, model: RetrievalModel) -> Losses:
    """Return the mean of `build_fare_objective` for `model` on the adversarial images."""
    return {"fare": build_fare_objective(batch)(model.encode_images(batch.adversarial_pixels), _ALL_IMAGES).mean()}


def _build_cross_entropy_objective(batch: AdversarialBatch, captions: list[str]) -> ImageObjective:
    context = batch.context
    texts = context.logit_scale * all_gather_with_grad(context.attack_model.encode_texts(captions).embedding)
    labels = batch.build_labels()
    caption_ids = all_gather_with_grad(labels.caption_ids)
    positive_mask = PairLabels(labels.image_ids, caption_ids, labels.positive_pair_ids).compute_positive_mask()
    return lambda image, indices: multi_positive_cross_entropy(image.embedding @ texts.T, positive_mask[indices])


def build_clean_caption_objective(batch: AdversarialBatch) -> ImageObjective:
    """Return each image's cross-entropy over the clean captions of all ranks. All ranks must call this."""
    return _build_cross_entropy_objective(batch, batch.clean_captions)


def build_adversarial_caption_objective(batch: AdversarialBatch) -> ImageObjective:
    """Return each image's cross-entropy over the adversarial captions of all ranks. All ranks must call this."""
    return _build_cross_entropy_objective(batch, batch.adversarial_captions)


def compute_tecoa_losses(batch: AdversarialBatch, model: RetrievalModel) -> Losses:
    """Return the mean of `build_clean_caption_objective` for `model` on the adversarial images."""
    objective = build_clean_caption_objective(batch)
    return {"tecoa": objective(model.encode_images(batch.adversarial_pixels), _ALL_IMAGES).mean()}


def compute_mmcoa_losses(batch: AdversarialBatch, model: RetrievalModel) -> Losses:
    """Return half the InfoNCE loss of adversarial images with clean captions, and half that of the converse."""
    pixels = torch.cat([batch.adversarial_pixels, batch.clean_pixels])
    adversarial_image, clean_image = model.encode_images(pixels).embedding.chunk(2)
    captions = batch.clean_captions + batch.adversarial_captions
    clean_text, adversarial_text = model.encode_texts(captions).embedding.chunk(2)
    labels, logit_scale = batch.build_labels(), batch.context.logit_scale
    return {
        "images": info_nce_loss(adversarial_image, clean_text, labels, logit_scale) / 2,
        "captions": info_nce_loss(clean_image, adversarial_text, labels, logit_scale) / 2,
    }


def compute_mat_losses(batch: AdversarialBatch, model: RetrievalModel) -> Losses:
    """Return the retrieval losses of `model` on the adversarial images and adversarial captions."""
    image, text = model.encode_images(batch.adversarial_pixels), model.encode_texts(batch.adversarial_captions)
    return compute_retrieval_losses(model, image, text, batch.build_labels(), batch.context.logit_scale)


def compute_clean_losses(batch: AdversarialBatch, model: RetrievalModel) -> Losses:
    """Return the retrieval losses of `model` on the clean pairs: the control without adversarial training."""
    image, text = model.encode_images(batch.clean_pixels), model.encode_texts(batch.clean_captions)
    return compute_retrieval_losses(model, image, text, batch.build_labels(), batch.context.logit_scale)
