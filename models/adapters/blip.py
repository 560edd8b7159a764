"""BLIP's retrieval model (Li et al., 2022), from transformers' BlipForImageTextRetrieval."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...runtime.errors import VlarmorError
from ..base import Encoded, Fused, FusionModel
from ..introspection import capture_hidden_states
from .bert import BertLayer, run_fusion
from .hf_base import TransformersModel


class _FusedAttention(nn.Module):
    """The image encoder's attention as one fused kernel. The original stores a 577 x 577 map for every head."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.qkv, self.projection, self.head_count = original.qkv, original.projection, original.num_heads

    def forward(self, hidden_states: Tensor, **_options: Any) -> tuple[Tensor, None]:
        query, key, value = self.qkv(hidden_states).unflatten(-1, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        return self.projection(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)), None


def _convert_layer(original: nn.Module, config: Any) -> BertLayer:
    """Return a BertLayer with the weights of `original`. It computes an image's keys once for all its captions."""
    with torch.device("meta"):
        layer = BertLayer(
            config.hidden_size, config.num_attention_heads, config.intermediate_size, config.encoder_hidden_size
        )
    layer.load_state_dict(original.state_dict(), assign=True)
    for module in layer.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = config.layer_norm_eps
    return layer


class Blip(TransformersModel, FusionModel):
    """BLIP from `source`. One BERT embeds captions without its cross-attention, and scores matches with it."""

    network_class = "BlipForImageTextRetrieval"
    attention = "eager"
    large_gallery_rerank_depth = 256  # `k_test` in the authors' MSCOCO config.

    def __init__(self, source: str) -> None:
        super().__init__(source)
        config = self.network.config
        if config.text_config.hidden_act != "gelu" or not config.text_config.is_decoder:
            raise VlarmorError(f"{source}: BLIP's text_config must have hidden_act gelu and is_decoder true")
        for block in self.network.vision_model.encoder.layers:
            block.self_attn = _FusedAttention(block.self_attn)
        encoder = self.network.text_encoder.encoder
        encoder.layer = nn.ModuleList(_convert_layer(original, config.text_config) for original in encoder.layer)
        # The checkpoint has no temperature, so it is kept in the config.
        self.log_scale = nn.Parameter(torch.tensor(float(config.logit_scale_init_value)))
        config.match_token_id = getattr(config, "match_token_id", self._find_match_token_id())

    def _find_match_token_id(self) -> int:
        """The authors trained matching with [ENC] in place of [CLS], the second of two tokens added to BERT's."""
        if "[ENC]" in (added_tokens := self.tokenizer.get_added_vocab()):
            return added_tokens["[ENC]"]
        vocab_size = self.network.config.text_config.vocab_size
        return vocab_size - 1 if vocab_size == self.tokenizer.vocab_size + 2 else self.tokenizer.cls_token_id

    def embed_images(self, pixels: Tensor, layers: bool) -> Encoded:
        """Project the ViT's class token, and return all its tokens for `fuse`."""
        with capture_hidden_states(self.network.vision_model.encoder.layers, layers) as states:
            tokens = self.network.vision_model(pixel_values=pixels).last_hidden_state
        return Encoded(self.network.vision_proj(tokens[:, 0]), tokens, layers=tuple(states))

    def embed_texts(self, captions: list[str], layers: bool) -> Encoded:
        """Project BERT's [CLS] token. The returned `tokens` are input embeddings that start with the match token."""
        ids, mask = self.tokenize(captions, "longest")
        bert = self.network.text_encoder
        hidden = bert.embeddings(ids)
        with capture_hidden_states(bert.encoder.layer, layers) as states:
            for layer in bert.encoder.layer:
                hidden = layer(hidden, mask)
        match_tokens = bert.embeddings(F.pad(ids[:, 1:], (1, 0), value=self.network.config.match_token_id))
        return Encoded(self.network.text_proj(hidden[:, 0]), match_tokens, mask, tuple(states))

    def fuse(self, image: Encoded, text: Encoded, image_indices: Tensor | None = None) -> Fused:
        """Run BERT with cross-attention on caption i and image `image_indices[i]`, or image i."""
        return run_fusion(self.network.text_encoder.encoder.layer, self.network.itm_head, image, text, image_indices)

    def rerank_score(self, match_logits: Tensor, cosine: Tensor) -> Tensor:
        """Return the match logit plus `cosine`."""
        return match_logits[:, 1] + cosine

    def logit_scale(self) -> Tensor:
        """Return the learned inverse temperature."""
        return self.log_scale.float().exp()

    def export(self, directory: Path) -> None:
        """Write a transformers directory into `directory`, with the learned temperature in its config."""
        self.network.config.logit_scale_init_value = self.log_scale.item()
        super().export(directory)
