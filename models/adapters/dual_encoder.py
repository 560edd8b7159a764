"""A retrieval model made of any image tower and any text tower, with or without a fusion encoder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoImageProcessor

from ...runtime.errors import VlarmorError, wrap_errors
from ...runtime.files import read_json, write_json
from ...runtime.redaction import redact_path, redact_settings
from ..base import Encoded, Fused, FusionModel, RetrievalModel
from ..downloads import load_tokenizer, wrap_load_errors
from ..preprocess import Preprocess
from ..settings import TowerSettings
from .bert import BertLayer, run_fusion
from .encoders import POOLING_COUNT, ImageTower, TextTower, load_encoder

_CONFIG_FILE, _WEIGHTS_FILE = "towers.json", "heads.safetensors"
_FUSION_HEAD_WIDTH = 32


class _Head(nn.Module):
    """Projects a tower's pooled tokens to an embedding."""

    def __init__(self, width: int, embed_dim: int, dropout: float) -> None:
        super().__init__()
        self.standardise = nn.Sequential(nn.GroupNorm(POOLING_COUNT, width), nn.Dropout(dropout))
        self.linear = nn.Linear(width, embed_dim)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * embed_dim), nn.GELU(), nn.Dropout(dropout), nn.Linear(2 * embed_dim, embed_dim)
        )

    def forward(self, tower_output: Encoded) -> Encoded:
        features = self.standardise(tower_output.embedding)
        return replace(tower_output, embedding=self.linear(features) + self.mlp(features))


class TowerModel(RetrievalModel):
    """A dual encoder. Its heads are randomly initialized, and `vlarmor.training.contrastive` trains them."""

    family = "towers"

    def __init__(self, settings: TowerSettings, image: Any, text: Any, tokenizer: Any, preprocess: Preprocess) -> None:
        super().__init__(preprocess)
        self.settings = settings
        self.image_tower = ImageTower(image, settings.grid).eval()
        self.text_tower = TextTower(text, tokenizer, settings.max_tokens).eval()
        with torch.no_grad():
            outputs = self.image_tower(torch.zeros(1, 3, *preprocess.size)), self.text_tower(["a"])
        self._token_widths = [output.tokens.shape[-1] for output in outputs]
        self.image_head, self.text_head = (
            _Head(output.embedding.shape[1], settings.embed_dim, settings.dropout) for output in outputs
        )
        self.log_scale = nn.Parameter(torch.tensor(1 / 0.07).log())

    def embed_images(self, pixels: Tensor, layers: bool) -> Encoded:
        """Run the image tower and its projection head."""
        return self.image_head(self.image_tower(pixels, layers))

    def embed_texts(self, captions: list[str], layers: bool) -> Encoded:
        """Run the text tower and its projection head."""
        return self.text_head(self.text_tower(captions, layers))

    def logit_scale(self) -> Tensor:
        """Return the learned inverse temperature, at most 100."""
        return self.log_scale.float().exp().clamp(max=100)

    def conventions(self) -> list[object]:
        """Return the base conventions and the tower settings."""
        return [*super().conventions(), self.settings.model_dump()]

    def get_head_weights(self) -> dict[str, Tensor]:
        """Return the tensors that belong to neither tower."""
        return {
            key: value for key, value in self.state_dict().items() if not key.startswith(("image_tower", "text_tower"))
        }

    def export(self, directory: Path) -> None:
        """Write each tower as a transformers subdirectory of `directory`, then the heads and towers.json."""
        self.image_tower.encoder.save_pretrained(directory / "image")
        self.text_tower.encoder.save_pretrained(directory / "text")
        self.text_tower.tokenizer.save_pretrained(directory / "text")
        save_file(self.get_head_weights(), directory / _WEIGHTS_FILE)
        normalization = {"mean": self.preprocess.mean, "std": self.preprocess.std}
        write_json(directory / _CONFIG_FILE, {"settings": redact_settings(self.settings.model_dump()), **normalization})


class FusedTowerModel(TowerModel, FusionModel):
    """ALBEF's architecture on other towers: BERT layers with cross-attention, and a matching head, above the text."""

    def __init__(self, settings: TowerSettings, image: Any, text: Any, tokenizer: Any, preprocess: Preprocess) -> None:
        super().__init__(settings, image, text, tokenizer, preprocess)
        self.rerank_depth = settings.rerank_depth
        width, (image_width, text_width) = _FUSION_HEAD_WIDTH * settings.fusion_heads, self._token_widths
        self.image_norm = nn.LayerNorm(image_width)
        self.text_entry = nn.Sequential(nn.Linear(text_width, width), nn.LayerNorm(width), nn.Dropout(settings.dropout))
        self.fusion = nn.ModuleList(
            BertLayer(width, settings.fusion_heads, 4 * width, image_width) for _ in range(settings.fusion_layers)
        )
        self.itm_head = nn.Linear(width, 2)

    def fuse(self, image: Encoded, text: Encoded, image_indices: Tensor | None = None) -> Fused:
        """Project the tokens, and run the fusion layers on caption i and image `image_indices[i]`, or image i."""
        image = replace(image, tokens=self.image_norm(image.tokens))
        text = replace(text, tokens=self.text_entry(text.tokens))
        return run_fusion(self.fusion, self.itm_head, image, text, image_indices)

    def rerank_score(self, match_logits: Tensor, cosine: Tensor) -> Tensor:
        """Return the match log-odds plus the scaled `cosine`: a head trained on a few thousand images is weak alone."""
        return match_logits[:, 1] - match_logits[:, 0] + self.logit_scale() * cosine


def _assemble_model(settings: TowerSettings, image: str, text: str, mean: list[float], std: list[float]) -> TowerModel:
    encoders = load_encoder(image, "pixel_values"), load_encoder(text, "input_ids")
    tokenizer = load_tokenizer(text)
    preprocess = Preprocess((settings.image_size, settings.image_size), tuple(mean), tuple(std))
    return (FusedTowerModel if settings.fusion_layers else TowerModel)(settings, *encoders, tokenizer, preprocess)


def build_towers(settings: TowerSettings) -> TowerModel:
    """Return the two pretrained towers that `settings` names, with randomly initialized heads."""
    with wrap_load_errors(f"the image processor of {settings.image}"):
        processor: Any = AutoImageProcessor.from_pretrained(settings.image, trust_remote_code=False)
    timm_config = getattr(processor, "data_config", None)
    mean, std = (
        (timm_config["mean"], timm_config["std"]) if timm_config else (processor.image_mean, processor.image_std)
    )
    model = _assemble_model(settings, settings.image, settings.text, mean, std)
    model.name = f"{redact_path(settings.image)} + {redact_path(settings.text)}"
    return model


def load_towers(target: str) -> TowerModel:
    """Load the exported directory `target`. Raises VlarmorError if a tensor is missing or unused."""
    directory = Path(target)
    config_file, weights_file = directory / _CONFIG_FILE, directory / _WEIGHTS_FILE
    with wrap_errors(config_file, KeyError, TypeError):
        config = read_json(config_file)
        settings, mean, std = TowerSettings.parse(config["settings"], config_file), config["mean"], config["std"]
    model = _assemble_model(settings, str(directory / "image"), str(directory / "text"), mean, std)
    with wrap_errors(weights_file, OSError, SafetensorError, RuntimeError):
        weights = load_file(weights_file)
        if missing := sorted(model.get_head_weights().keys() - weights.keys()):
            raise VlarmorError(f"{weights_file}: lacks {', '.join(missing[:5])}")
        if unused := model.load_state_dict(weights, strict=False).unexpected_keys:
            raise VlarmorError(
                f"{weights_file}: has tensors that {_CONFIG_FILE} has no layer for: {', '.join(unused[:5])}"
            )
    return model
