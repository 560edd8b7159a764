"""Image and text towers that wrap any transformers encoder."""

import inspect
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import MODEL_MAPPING, AutoConfig

from ...runtime.errors import VlarmorError
from ..base import Encoded
from ..downloads import check_hub_access, wrap_load_errors
from ..introspection import flatten_feature_map
from .hf_base import load_pretrained_strict

POOLING_COUNT = 3
"""The number of vectors that `pool_tokens` concatenates."""


def load_encoder(name: str, main_input: str) -> Any:
    """Load the pretrained encoder `name` without its pooler, which is unused and which many checkpoints lack.

    Raises VlarmorError unless it is a single encoder whose input is `main_input`.
    """
    if not Path(name).is_dir():
        check_hub_access(name, ["config.json"], "Name a tower by its hub name or its directory.")
    with wrap_load_errors(name):
        model_class: Any = MODEL_MAPPING[type(AutoConfig.from_pretrained(name, trust_remote_code=False))]
    encoder = load_pretrained_strict(
        model_class, name, **_filter_supported_options(model_class.__init__, add_pooling_layer=False)
    )
    if encoder.main_input_name != main_input or encoder.config.sub_configs or encoder.config.is_encoder_decoder:
        raise VlarmorError(f"{name}: a {model_class.__name__} is not a plain encoder of {main_input}")
    return encoder


def _filter_supported_options(function: Any, **options: object) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key in inspect.signature(function).parameters}


def pool_tokens(tokens: Tensor, mask: Tensor | None) -> Tensor:
    """Concatenate the first, mean and maximum of `tokens` (n, length, width) under `mask`, as (n, 3 * width)."""
    token_mask = torch.ones_like(tokens[..., :1], dtype=torch.bool) if mask is None else mask[..., None]
    mean = (tokens * token_mask).sum(1) / token_mask.sum(1)
    return torch.cat([tokens[:, 0], mean, tokens.masked_fill(~token_mask, -torch.inf).amax(1)], 1)


class ImageTower(nn.Module):
    """Returns one summary token and at most `grid` x `grid` pooled tokens of a transformer or CNN `encoder`."""

    def __init__(self, encoder: Any, grid: int) -> None:
        super().__init__()
        self.encoder, self.grid = encoder, grid
        self._options = _filter_supported_options(encoder.forward, interpolate_pos_encoding=True)

    def forward(self, pixels: Tensor, layers: bool = False) -> Encoded:
        """Encode normalized `pixels` (n, 3, height, width), with hidden states if `layers`."""
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        output = self.encoder(pixels, output_hidden_states=layers, **self._options)
        states = flatten_feature_map(output.last_hidden_state)
        side = math.isqrt(states.shape[1])
        # Tokens before the square grid are a class token and registers.
        summary = states[:, 0] if states.shape[1] > side * side else states.mean(1)
        feature_map = states[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
        tokens = torch.cat(
            [summary[:, None], flatten_feature_map(F.adaptive_avg_pool2d(feature_map, min(side, self.grid)))], 1
        )
        hidden = tuple(map(flatten_feature_map, output.hidden_states[1:])) if layers else ()
        return Encoded(pool_tokens(tokens, None), tokens, None, hidden)


class TextTower(nn.Module):
    """Returns the tokens of a text `encoder`, for captions truncated to `max_tokens`."""

    def __init__(self, encoder: Any, tokenizer: Any, max_tokens: int) -> None:
        super().__init__()
        self.encoder, self.tokenizer, self.max_tokens = encoder, tokenizer, max_tokens

    def forward(self, captions: list[str], layers: bool = False) -> Encoded:
        """Tokenize and encode `captions`, with hidden states if `layers`."""
        batch = self.tokenizer(
            captions, padding=True, padding_side="right", truncation=True, max_length=self.max_tokens
        )
        ids, mask = (torch.tensor(batch[key], device=self.encoder.device) for key in ("input_ids", "attention_mask"))
        output = self.encoder(input_ids=ids, attention_mask=mask, output_hidden_states=layers)
        tokens, token_mask = output.last_hidden_state, mask.bool()
        return Encoded(
            pool_tokens(tokens, token_mask), tokens, token_mask, tuple(output.hidden_states[1:]) if layers else ()
        )
