"""ALBEF's retrieval model (Li et al., 2021), which is also TCL's, under the key names of the authors' checkpoints."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ...runtime.devices import to_device
from ...runtime.errors import VlarmorError
from ...runtime.files import write_json
from ..base import Encoded, Fused, FusionModel
from ..introspection import capture_hidden_states
from ..preprocess import Preprocess
from ..specs import ALBEF_WEIGHTS
from .bert import LAYER_NORM_EPS, BertLayer, run_fusion

CleaningStyle = Literal["albef", "lavis"]

CONFIG_FILE = "albef_config.json"
_MOMENTUM_MODULES = ("visual_encoder", "text_encoder", "vision_proj", "text_proj")
_PUNCTUATION_TABLES = {
    "albef": str.maketrans("-/", "  ", ",.'!?\"()*#:;~"),
    "lavis": str.maketrans(dict.fromkeys('.!"()*#:;~', " ")),
}


@dataclass(frozen=True)
class AlbefConfig:
    """ALBEF's architecture and tokenization. The defaults are the official model. Every MLP has an expansion of 4."""

    image_size: int = 384
    patch_size: int = 16
    vision_width: int = 768
    vision_layers: int = 12
    vision_heads: int = 12
    text_width: int = 768
    text_layers: int = 12
    text_heads: int = 12
    fusion_layer: int = 6
    """The first text layer with cross-attention. Those before it are the text tower."""
    vocab_size: int = 30522
    max_positions: int = 512
    embed_dim: int = 256
    max_tokens: int = 30
    sep: bool = False
    """Whether [SEP] ends a caption. The authors' tokenizer omits it."""
    rerank_adds_cosine: bool | float = False
    """Whether the re-ranking score includes the cosine. A number is its weight."""
    rerank_depth: int = 128
    cleaning: CleaningStyle = "albef"
    """The code base whose rules lowercase a caption and remove its punctuation."""

    def __post_init__(self) -> None:
        if nonpositive_fields := [name for name, value in asdict(self).items() if type(value) is int and value < 1]:
            raise VlarmorError(f"ALBEF config: {nonpositive_fields[0]} must be at least 1")
        constraints = {
            "fusion_layer must be below text_layers": self.fusion_layer < self.text_layers,
            "image_size must be a multiple of patch_size": self.image_size % self.patch_size == 0,
            "vision_width must be a multiple of vision_heads": self.vision_width % self.vision_heads == 0,
            "text_width must be a multiple of text_heads": self.text_width % self.text_heads == 0,
            "max_tokens must be between 3 and max_positions": 3 <= self.max_tokens <= self.max_positions,
        }
        if violations := [constraint for constraint, is_satisfied in constraints.items() if not is_satisfied]:
            raise VlarmorError(f"ALBEF config: {violations[0]}")


def _clean_caption(caption: str, style: CleaningStyle) -> str:
    """Lowercase `caption` and remove its punctuation as the code base `style` does.

    Their truncation at 30 or 50 words is omitted, because it has an effect only beyond the token limit.
    """
    caption = caption.lower().translate(_PUNCTUATION_TABLES[style])
    if style == "albef":
        caption = caption.replace("<person>", "person")
    return " ".join(caption.split())


class _Embeddings(nn.Module):
    def __init__(self, config: AlbefConfig) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(config.vocab_size, config.text_width)
        self.position_embeddings = nn.Embedding(config.max_positions, config.text_width)
        self.token_type_embeddings = nn.Embedding(2, config.text_width)
        self.LayerNorm = nn.LayerNorm(config.text_width, eps=LAYER_NORM_EPS)

    def forward(self, ids: Tensor) -> Tensor:
        positions = torch.arange(ids.shape[1], device=ids.device)
        segment = self.token_type_embeddings(ids.new_zeros(1))
        return self.LayerNorm(self.word_embeddings(ids) + segment + self.position_embeddings(positions))


class _Bert(nn.Module):
    def __init__(self, config: AlbefConfig) -> None:
        super().__init__()
        width = config.text_width
        self.embeddings = _Embeddings(config)
        layers = nn.ModuleList(
            BertLayer(width, config.text_heads, 4 * width, config.vision_width if i >= config.fusion_layer else None)
            for i in range(config.text_layers)
        )
        self.encoder = nn.ModuleDict({"layer": layers})
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.encoder["layer"].children())


class Albef(FusionModel):
    """A ViT, and a BERT whose lower layers encode a caption and whose upper layers fuse it with an image."""

    family = "albef"

    def __init__(self, config: AlbefConfig, tokenizer: Any) -> None:
        """`tokenizer` is any transformers tokenizer with [CLS] and [SEP]."""
        super().__init__(Preprocess((config.image_size, config.image_size)))
        if len(tokenizer) > config.vocab_size:
            raise VlarmorError(f"the tokenizer has {len(tokenizer)} tokens, but vocab_size is {config.vocab_size}")
        if tokenizer.cls_token_id is None or tokenizer.sep_token_id is None:
            raise VlarmorError("ALBEF needs a BERT-style tokenizer, with [CLS] and [SEP]")
        self.config, self.tokenizer, self.rerank_depth = config, tokenizer, config.rerank_depth
        if config.cleaning == "albef" and config.rerank_depth == AlbefConfig.rerank_depth:
            self.large_gallery_rerank_depth = 256  # `k_test` in ALBEF's and TCL's MSCOCO configs. LAVIS keeps 128.
        self.visual_encoder = VisionTransformer(
            img_size=config.image_size,
            patch_size=config.patch_size,
            embed_dim=config.vision_width,
            depth=config.vision_layers,
            num_heads=config.vision_heads,
            num_classes=0,
        )
        self.text_encoder = _Bert(config)
        self.vision_proj = nn.Linear(config.vision_width, config.embed_dim)
        self.text_proj = nn.Linear(config.text_width, config.embed_dim)
        self.itm_head = nn.Linear(config.text_width, 2)
        self.temp = nn.Parameter(torch.tensor(0.07))

    def tokenize(self, captions: list[str]) -> tuple[Tensor, Tensor]:
        """Return the (n, length) token ids of `captions`, padded on the right, and a mask that is false on padding."""
        start, end = [self.tokenizer.cls_token_id], [self.tokenizer.sep_token_id] if self.config.sep else []
        max_length = self.config.max_tokens - len(start + end)
        cleaned = [_clean_caption(caption, self.config.cleaning) for caption in captions]
        token_ids = self.tokenizer(cleaned, add_special_tokens=False, truncation=True, max_length=max_length)[
            "input_ids"
        ]
        sequences = [torch.tensor(start + caption_ids + end) for caption_ids in token_ids]
        ids = to_device(pad_sequence(sequences, batch_first=True, padding_value=-1), self.device)
        return ids.clamp(min=0), ids >= 0

    def embed_images(self, pixels: Tensor, layers: bool) -> Encoded:
        """Project the ViT's class token, and return all its tokens for `fuse`."""
        with capture_hidden_states(self.visual_encoder.blocks, layers) as states:
            tokens = self.visual_encoder.forward_features(pixels)
        return Encoded(self.vision_proj(tokens[:, 0]), tokens, layers=tuple(states))

    def embed_texts(self, captions: list[str], layers: bool) -> Encoded:
        """Run the BERT layers below `config.fusion_layer`, and project the [CLS] token."""
        ids, mask = self.tokenize(captions)
        text_layers = self.text_encoder.layers[: self.config.fusion_layer]
        hidden = self.text_encoder.embeddings(ids)
        with capture_hidden_states(text_layers, layers) as states:
            for layer in text_layers:
                hidden = layer(hidden, mask)
        return Encoded(self.text_proj(hidden[:, 0]), hidden, mask, tuple(states))

    def fuse(self, image: Encoded, text: Encoded, image_indices: Tensor | None = None) -> Fused:
        """Run the BERT layers from `config.fusion_layer` on caption i and image `image_indices[i]`, or image i."""
        return run_fusion(
            self.text_encoder.layers[self.config.fusion_layer :], self.itm_head, image, text, image_indices
        )

    def rerank_score(self, match_logits: Tensor, cosine: Tensor) -> Tensor:
        """Return the match logit, plus `cosine` weighted by `config.rerank_adds_cosine`."""
        return match_logits[:, 1] + self.config.rerank_adds_cosine * cosine

    def conventions(self) -> list[object]:
        """Return the base conventions and every field of the config."""
        return [*super().conventions(), asdict(self.config)]

    def logit_scale(self) -> Tensor:
        """Return the inverse of the learned temperature, which is clamped to [0.001, 0.5]."""
        return 1 / self.temp.float().clamp(0.001, 0.5)

    def export(self, directory: Path) -> None:
        """Write albef.pth in the authors' format, the config and the tokenizer into `directory`."""
        state = {key: tensor.detach().to("cpu", torch.float32) for key, tensor in self.state_dict().items()}
        state["text_encoder.embeddings.position_ids"] = torch.arange(self.config.max_positions)[None]
        # The authors' loader reads the momentum copies. They share storage here, so the file does not grow.
        for key, tensor in list(state.items()):
            module, _, suffix = key.partition(".")
            if module in _MOMENTUM_MODULES:
                state[f"{module}_m.{suffix}"] = tensor
        torch.save({"model": state}, directory / ALBEF_WEIGHTS)
        write_json(directory / CONFIG_FILE, asdict(self.config))
        self.tokenizer.save_pretrained(directory)
