"""Candidate substitutes from a masked language model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForMaskedLM

from ...data.word_spans import Span, find_word_spans
from ...models.adapters.hf_base import load_pretrained_strict
from ...models.batching import infer_text_batch_size
from ...models.cpu_kernels import use_fast_kernels
from ...models.demo_names import resolve_demo_model
from ...models.downloads import load_tokenizer
from .letter_case import match_letter_case
from .stop_words import STOP_WORDS

_CONTEXT_CHARACTERS = 120
"""The context on each side of a word. It bounds the cost of a very long caption."""


class MaskedLm:
    """A CandidateGenerator that returns up to `count` substitutes per word from the masked language model `name`."""

    def __init__(self, name: str, count: int, device: torch.device, dtype: torch.dtype) -> None:
        self.tokenizer = load_tokenizer(resolve_demo_model(name))
        self.model = load_pretrained_strict(AutoModelForMaskedLM, resolve_demo_model(name)).to(device, dtype)
        self.model.eval().requires_grad_(False)
        self.count, self._batch_size = count, infer_text_batch_size(self.model)
        self._vocabulary = self._build_candidate_vocabulary()
        self._token_ids = torch.tensor(list(self._vocabulary), device=device)

    def _tokenize_words(self, words: list[str]) -> list[list[int]]:
        return self.tokenizer([f" {word}" for word in words], add_special_tokens=False)["input_ids"]

    def _build_candidate_vocabulary(self) -> dict[int, str]:
        """Return the single-token words by token id, except stop words, numbers and ASCII words under three letters."""
        words = [text.strip() for text in self.tokenizer.batch_decode([[i] for i in range(len(self.tokenizer))])]
        return {
            token_id: word
            for token_id, (word, subword_ids) in enumerate(zip(words, self._tokenize_words(words), strict=True))
            if subword_ids == [token_id]
            and find_word_spans(word) == [(0, len(word))]
            and (len(word) > 2 or not word.isascii())
            and not any(map(str.isdigit, word))
            and word.casefold() not in STOP_WORDS
        }

    def __call__(self, requests: Sequence[tuple[str, Span]]) -> list[list[str]]:
        """Return, for each (caption, word span) of `requests`, the most probable other words, in the word's case."""
        batches = (requests[start : start + self._batch_size] for start in range(0, len(requests), self._batch_size))
        return [substitutes for batch in batches for substitutes in self._generate_batch(batch)]

    @torch.no_grad()
    def _generate_batch(self, requests: Sequence[tuple[str, Span]]) -> list[list[str]]:
        words = [caption[start:end] for caption, (start, end) in requests]
        texts, word_ends = [], []
        for (caption, (start, end)), word, subword_ids in zip(
            requests, words, self._tokenize_words(words), strict=True
        ):
            # As in BERT-Attack, the word is not masked, which keeps its substitutes semantically close. A word of
            # several subwords has no single output position, so it is masked.
            target = word if len(subword_ids) == 1 else self.tokenizer.mask_token
            prefix = caption[max(0, start - _CONTEXT_CHARACTERS) : start]
            texts.append(prefix + target + caption[end : end + _CONTEXT_CHARACTERS])
            word_ends.append(len(prefix) + len(target))
        batch = self.tokenizer(texts, padding=True, padding_side="right", truncation=True, return_offsets_mapping=True)
        positions = [
            max(position for position, (start, end) in enumerate(offsets) if start < end and start < word_end)
            for offsets, word_end in zip(batch["offset_mapping"], word_ends, strict=True)
        ]
        device = self._token_ids.device
        inputs = {key: torch.tensor(batch[key], device=device) for key in ("input_ids", "attention_mask")}

        def select_positions(_encoder: nn.Module, _inputs: Any, output: Any) -> None:
            """Pass only the requested position to the head, which scores the entire vocabulary for each position."""
            output["last_hidden_state"] = output["last_hidden_state"][range(len(texts)), positions, None]

        with self.model.base_model.register_forward_hook(select_positions), use_fast_kernels(self.model):
            logits = self.model(**inputs).logits[:, 0, self._token_ids]
        # Take twice `count`, because the vocabulary may hold the original word in several letter cases.
        top_ids = self._token_ids[logits.topk(min(2 * self.count + 2, len(self._token_ids))).indices].tolist()
        return [self._decode_substitutes(word, token_ids) for word, token_ids in zip(words, top_ids, strict=True)]

    def _decode_substitutes(self, word: str, token_ids: list[int]) -> list[str]:
        substitutes = dict.fromkeys(match_letter_case(self._vocabulary[token_id], word) for token_id in token_ids)
        return [substitute for substitute in substitutes if substitute.casefold() != word.casefold()][: self.count]
