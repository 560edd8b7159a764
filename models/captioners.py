"""Image captioning models: a local transformers model, or one behind an OpenAI-compatible endpoint."""

import os
from base64 import b64encode
from typing import Any, Protocol
from urllib.parse import urlsplit

import requests
import torch
from requests.adapters import HTTPAdapter
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image
from transformers import AutoModelForImageTextToText, AutoProcessor
from urllib3.util import Retry

from ..data.shards.sample import encode_png
from ..runtime.devices import get_compute_dtype, get_default_device
from ..runtime.errors import VlarmorError, wrap_errors
from .adapters.hf_base import load_pretrained_strict, suppress_transformers_logging
from .base import hash_weights
from .downloads import check_hub_access, wrap_load_errors
from .specs import get_model_label, redact_url, resolve_local_path

KEY_VARIABLE = "VLARMOR_API_KEY"
"""Not OPENAI_API_KEY, which would be sent to any host that the user names."""
_MAX_TOKENS = 60
_CONTENT_FILTER_CODES = "content_filter", "content_policy_violation"
_TIMEOUT_SECONDS = 120


class Captioner(Protocol):
    """Generates a caption for an image."""

    identity: dict[str, str]
    """The values that determine its captions. They contain no secret."""

    def __call__(self, image: Tensor) -> str:
        """Caption a uint8 (3, height, width) `image`. A refused or empty response gives the empty string."""
        ...


class LocalCaptioner:
    """The transformers model `name`, a hub name or a directory. It receives `prompt` only if it has a chat template."""

    def __init__(self, name: str, prompt: str) -> None:
        target = name.removeprefix("hf:")
        directory = resolve_local_path(target)
        source = str(directory) if directory.is_dir() else target
        if not directory.is_dir():
            check_hub_access(target, ["config.json"], "Name a captioning model by its hub name or its directory.")
        device = get_default_device()
        self._model = load_pretrained_strict(AutoModelForImageTextToText, source).eval()
        self.identity = {"model": get_model_label(name), "sha256": hash_weights(self._model), "prompt": prompt}
        self._model.to(device, get_compute_dtype("auto", device))
        with wrap_load_errors(f"the processor of {name}"), suppress_transformers_logging():
            self._processor: Any = AutoProcessor.from_pretrained(source, trust_remote_code=False)
        # A canvas is so small that tiles would only be upscaled crops of it.
        self._processor_options = (
            {"do_image_splitting": False} if hasattr(self._processor.image_processor, "do_image_splitting") else {}
        )
        if getattr(self._processor, "chat_template", None):
            chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
            self._processor_options |= {"text": self._processor.apply_chat_template(chat, add_generation_prompt=True)}

    @torch.no_grad()
    def __call__(self, image: Tensor) -> str:
        """Caption a uint8 (3, height, width) `image` by greedy decoding."""
        inputs = self._processor(images=[to_pil_image(image)], return_tensors="pt", **self._processor_options)
        inputs = inputs.to(self._model.device, self._model.dtype)
        (ids,) = self._model.generate(**inputs, max_new_tokens=_MAX_TOKENS, do_sample=False)
        output_includes_prompt = "input_ids" in inputs and not self._model.config.is_encoder_decoder
        prompt_length = inputs["input_ids"].shape[1] if output_includes_prompt else 0
        return self._processor.decode(ids[prompt_length:], skip_special_tokens=True).strip()


class EndpointCaptioner:
    """Sends each image with `prompt` to `model` at an OpenAI-compatible API. The key is read from `KEY_VARIABLE`."""

    def __init__(self, endpoint: str, model: str, prompt: str) -> None:
        """`endpoint` is the base URL, such as https://HOST/v1. Raises VlarmorError if it or the key is invalid."""
        with wrap_errors(redact_url(endpoint), ValueError):
            if urlsplit(endpoint).scheme not in ("http", "https") or redact_url(endpoint) != endpoint:
                raise ValueError(
                    f"the endpoint must be an http or https URL with no password or query; set a key in {KEY_VARIABLE}"
                )
        self._url = f"{endpoint.rstrip('/').removesuffix('/chat/completions')}/chat/completions"
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        self.identity = {"endpoint": endpoint, "model": model, "prompt": prompt}
        if not (self._key.isascii() and self._key.isprintable()):
            raise VlarmorError(f"{KEY_VARIABLE} is not a valid HTTP header value; use printable ASCII only")
        self._session = requests.Session()
        retry = Retry(5, connect=1, backoff_factor=1, status_forcelist=(429, 500, 502, 503, 504), allowed_methods=None)
        self._session.mount(self._url, HTTPAdapter(max_retries=retry))

    def _redact_key(self, text: str) -> str:
        return text.replace(self._key, "[the key]") if self._key else text

    def __call__(self, image: Tensor) -> str:
        """Caption a uint8 (3, height, width) `image`. Raises VlarmorError if the request fails after retries."""
        image_url = {"url": f"data:image/png;base64,{b64encode(encode_png(image)).decode()}"}
        content = [{"type": "text", "text": self.identity["prompt"]}, {"type": "image_url", "image_url": image_url}]
        body = {"model": self.identity["model"], "messages": [{"role": "user", "content": content}]}
        body |= {"temperature": 0, "max_tokens": _MAX_TOKENS}
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            response = self._session.post(
                self._url, json=body, headers=headers, timeout=_TIMEOUT_SECONDS, allow_redirects=False
            )
        except (OSError, ValueError) as error:
            raise VlarmorError(f"{self._url}: {self._redact_key(str(error))}") from None
        try:
            payload = response.json()
            if response.status_code == 400 and payload["error"]["code"] in _CONTENT_FILTER_CODES:
                return ""
            choice = payload["choices"][0]
            if choice.get("finish_reason") in _CONTENT_FILTER_CODES:
                return ""
            return self._redact_key((choice["message"].get("content") or "").strip())
        except (ValueError, LookupError, TypeError, AttributeError):
            excerpt = " ".join(self._redact_key(response.text).split())[:300]
            raise VlarmorError(f"{self._url}: answered {response.status_code} with no caption: {excerpt}") from None
