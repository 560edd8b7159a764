"""Faster CPU kernels that override PyTorch's functions for any library's model in eval mode."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_MIN_ONEDNN_WEIGHT_COUNT = 1 << 16
"""For a layer with fewer weights, oneDNN's overhead per call exceeds its speedup."""
_CPU_CAPABILITIES = torch.cpu.get_capabilities()
_IS_ONEDNN_FASTER = (
    "AMD" in _CPU_CAPABILITIES.get("cpu_name", "")
    and _CPU_CAPABILITIES.get("avx512_f")
    and torch.backends.mkldnn.is_available()
)
"""PyTorch dispatches float32 to MKL, which does not use AVX-512 on AMD processors. With only AVX2, MKL is faster."""
_is_active = ContextVar("fast_kernels", default=False)


class _OneDnnLinear(torch.autograd.Function):
    """A linear layer computed by oneDNN, differentiable only with respect to its input."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, None, None]:
        return _OneDnnLinear.apply(gradients[0].contiguous(), ctx.weight.T, None), None, None


def _compute_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    # For a non-contiguous input, PyTorch would copy a frozen weight once for every token.
    inputs, is_trainable = input.contiguous(), weight.requires_grad or (bias is not None and bias.requires_grad)
    is_float32 = weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if is_trainable or not is_float32 or weight.numel() < _MIN_ONEDNN_WEIGHT_COUNT or not _IS_ONEDNN_FASTER:
        return F.linear(inputs, weight, bias)
    return _OneDnnLinear.apply(inputs, weight, bias)


def _compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Use two matrix products for bfloat16, because the fused kernel uses bfloat16 instructions only with AMX."""
    if query.dtype != torch.bfloat16 or dropout_p or is_causal or enable_gqa:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    scores = (query * (scale or query.shape[-1] ** -0.5)) @ key.contiguous().mT
    if attn_mask is not None:
        min_score = torch.finfo(scores.dtype).min
        scores = scores.masked_fill(~attn_mask, min_score) if attn_mask.dtype == torch.bool else scores + attn_mask
    return scores.softmax(-1) @ value


def _compute_gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """Use the exact form for bfloat16, which is four times as fast as the tanh form.

    The two differ by at most 0.0005, which is less than the rounding error of bfloat16 at 0.3.
    """
    return F.gelu(input, approximate="none" if input.dtype == torch.bfloat16 else approximate)


def _compute_conv2d(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """With channels last, a ViT's patches are contiguous tokens, which avoids a copy in every layer."""
    return F.conv2d(input.contiguous(memory_format=torch.channels_last), *args, **kwargs)


_KERNELS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.linear: _compute_linear,
    F.scaled_dot_product_attention: _compute_attention,
    F.gelu: _compute_gelu,
    F.conv2d: _compute_conv2d,
}


# The same code object without its entry check, which would dispatch to the active mode again. This does the job of
# `torch.overrides.redispatch_function`, which torch 2.11 lacks.
_run_multi_head_attention = FunctionType(
    F.multi_head_attention_forward.__code__,
    vars(F) | {"has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


class FunctionOverrideMode(TorchFunctionMode):
    """A context manager that overrides each PyTorch function in `replacements` by its value."""

    def __init__(self, replacements: Mapping[Callable[..., Any], Callable[..., Any]]) -> None:
        super().__init__()
        self._replacements = replacements

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.multi_head_attention_forward:
            with self:  # The functions that it calls are overridden too.
                return _run_multi_head_attention(*args, **(kwargs or {}))
        return self._replacements.get(func, func)(*args, **(kwargs or {}))


@contextmanager
def use_fast_kernels(network: nn.Module) -> Iterator[None]:
    """Use the fast kernels inside this context, unless `network` is in training mode or not on the CPU.

    Only the outermost context takes effect, so a `FunctionOverrideMode` inside it intercepts calls before the kernels.
    """
    if _is_active.get() or network.training or not next(network.parameters()).is_cpu:
        yield
        return
    token = _is_active.set(True)
    try:
        with FunctionOverrideMode(_KERNELS):
            yield
    finally:
        _is_active.reset(token)
