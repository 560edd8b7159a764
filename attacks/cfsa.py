"""The Cross-modal Fusion Semantic Attack: a gate, then refinement of pixels and words."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..models.base import FusionModel
from .image.pgd import LinfBall, ProjectedGradientAscent
from .objectives.cosine import build_text_cosine_objective, compute_image_direction
from .objectives.hidden_state import EncoderStateObjective, FusionStateObjective, HiddenStateObjective
from .state import AttackState


@dataclass(frozen=True)
class CfsaStep:
    """Refine the pairs whose similarity S exceeds `tau` after SAM-AET, and record the gate in the state's metadata."""

    tau: float
    fusion_model: FusionModel | None
    """The model whose cross-attention layers are attacked. If None, the surrogate's encoder layers are used."""

    def __call__(self, state: AttackState) -> None:
        scores = state.compute_similarity().tolist()
        if image_indices := [index for index, score in enumerate(scores) if score > self.tau]:
            caption_indices = [
                caption_index
                for caption_index, image_index in enumerate(state.pairs.caption_to_image)
                if scores[image_index] > self.tau
            ]
            if self.fusion_model is None:
                hidden_state = EncoderStateObjective(state, image_indices, caption_indices)
            else:
                hidden_state = FusionStateObjective(state, image_indices, caption_indices, self.fusion_model)
            if state.settings.modality != "text":
                _refine_images(state, hidden_state, image_indices)
            if state.settings.modality != "image":
                _refine_captions(state, hidden_state, caption_indices)
        final_scores = state.compute_similarity().tolist()
        for metadata, score, final_score in zip(state.metadata, scores, final_scores, strict=True):
            metadata["gate"] = {"score": score, "open": score > self.tau, "final_score": final_score}


def _refine_images(state: AttackState, hidden_state: HiddenStateObjective, image_indices: list[int]) -> None:
    settings, hidden_state_objective = state.settings, hidden_state.build_image_objective()
    first_stage_direction = settings.cfsa.keep * compute_image_direction(state)[image_indices]

    def objective(pixels: Tensor) -> Tensor:
        values, image = hidden_state_objective(pixels)
        return values + (image.embedding * first_stage_direction).sum(-1)

    ascent = ProjectedGradientAscent(settings.cfsa.steps, settings.get_step_size(settings.cfsa.steps))
    ball = LinfBall(state.clean.pixels[image_indices], settings.eps)
    refined, _ = ascent.run(objective, ball, state.current.pixels[image_indices])
    state.replace_images(image_indices, refined)


def _refine_captions(state: AttackState, hidden_state: HiddenStateObjective, caption_indices: list[int]) -> None:
    hidden_state_objective = hidden_state.build_text_objective()
    first_stage_objective = build_text_cosine_objective(clean=0.6, final=0.4)(state)

    def objective(texts: list[str], indices: list[int]) -> Tensor:
        return hidden_state_objective(texts, indices) + state.settings.cfsa.keep * first_stage_objective(texts, indices)

    # The search starts from the clean captions to stay within the one-word budget. Its result replaces SAM-AET's
    # caption only if it scores higher.
    refined = state.word_search.find_best_captions(objective, caption_indices)
    current = [state.captions[index] for index in caption_indices]
    is_better = torch.gt(objective(refined, caption_indices), objective(current, caption_indices)).tolist()
    replacements = {
        index: caption for index, caption, better in zip(caption_indices, refined, is_better, strict=True) if better
    }
    state.captions = [replacements.get(index, caption) for index, caption in enumerate(state.captions)]
