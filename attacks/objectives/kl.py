"""KL-divergence objectives of PGD, BERT-Attack and Co-Attack."""

from torch import Tensor
from torch.nn import functional as F

from ...models.base import Encoded
from ..image.pgd import PixelObjective
from ..state import AttackState
from ..text.search import TextObjective


def compute_kl_divergence(features: Tensor, reference: Tensor) -> Tensor:
    """Return K = KL(softmax(`reference`) || softmax(`features`)), shape (n,), for inputs (n, dim).

    It uses float64, because the softmax of a unit vector is almost uniform.
    """
    log_probabilities, reference_log_probabilities = (x.double().log_softmax(-1) for x in (features, reference))
    return F.kl_div(log_probabilities, reference_log_probabilities, reduction="none", log_target=True).sum(-1)


def build_image_kl_objective(state: AttackState) -> PixelObjective:
    """Return K(x', x), between the features of the adversarial and the clean image."""
    return lambda pixels: compute_kl_divergence(
        state.model.encode_images(pixels).features, state.clean.encode().features
    )


def build_text_kl_objective(state: AttackState) -> TextObjective:
    """Return K(t', t), between the features of the adversarial and the clean caption."""
    return lambda texts, caption_indices: compute_kl_divergence(
        state.encode_texts(texts).features, state.encode_clean_texts().features[caption_indices]
    )


def build_co_attack_objective(state: AttackState) -> PixelObjective:
    """Return K(x', x) + 3 K(x', t'), with the second term on unit vectors.

    With a fusion encoder F, return K(F(x', t'), F(x, t')) + 3 K(F(x', t'), F(x, t)).
    """
    fusion_encoder, text = state.model.fusion_encoder, state.encode_texts(state.captions)

    def compute_features(image: Encoded, captions: Encoded) -> Tensor:
        if fusion_encoder is None:
            return image.features[state.caption_to_image]
        return fusion_encoder.fuse(image, captions, state.caption_to_image).layers[-1][:, 0]

    image_reference = compute_features(state.clean.encode(), text)
    cross_modal_reference = (
        text.embedding if fusion_encoder is None else compute_features(state.clean.encode(), state.encode_clean_texts())
    )

    def objective(pixels: Tensor) -> Tensor:
        features = compute_features(state.model.encode_images(pixels), text)
        cross_modal_features = F.normalize(features, dim=-1) if fusion_encoder is None else features
        return state.average_per_image(
            compute_kl_divergence(features, image_reference)
            + 3 * compute_kl_divergence(cross_modal_features, cross_modal_reference)
        )

    return objective
