import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from vlarmor.models.cpu_kernels import use_fast_kernels
from vlarmor.runtime.seeds import make_generator


@pytest.fixture(autouse=True)
def enable_onednn(monkeypatch):
    monkeypatch.setattr("vlarmor.models.cpu_kernels._IS_ONEDNN_FASTER", torch.backends.mkldnn.is_available())


def sample_noise(*shape, seed=0):
    return torch.randn(shape, generator=make_generator(seed))


def compute_output_and_gradient(function, inputs):
    inputs = inputs.clone().requires_grad_()
    output = function(inputs)
    return output.float(), torch.autograd.grad((output * sample_noise(*output.shape, seed=1)).sum(), inputs)[0].float()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize("masked", [False, True])
def test_fast_kernels_match_default_outputs_and_gradients(dtype, tolerance, masked):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(256, 4, 512, activation=nn.GELU("tanh"), batch_first=True)
    layer, tokens = layer.eval().requires_grad_(False), sample_noise(2, 9, 256)
    padding = torch.arange(9) >= torch.tensor([[9], [4]]) if masked else None
    expected = compute_output_and_gradient(lambda x: layer(x, src_key_padding_mask=padding), tokens)
    fast = copy.deepcopy(layer).to(dtype)
    with use_fast_kernels(fast):
        actual = compute_output_and_gradient(lambda x: fast(x.to(dtype), src_key_padding_mask=padding), tokens)
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert (actual_tensor - expected_tensor).norm() < tolerance * expected_tensor.norm()


@pytest.mark.parametrize(
    "options", [{"attn_mask": torch.ones(5, 5).triu().bool()}, {"is_causal": True}, {"scale": 1.0}]
)
def test_bf16_attention_applies_mask_causality_and_scale(options):
    query_key_value = sample_noise(3, 2, 2, 5, 8).bfloat16()
    with use_fast_kernels(nn.Linear(1, 1).eval()):
        actual = F.scaled_dot_product_attention(*query_key_value, **options)
    torch.testing.assert_close(
        actual, F.scaled_dot_product_attention(*query_key_value, **options), atol=0.05, rtol=0.05
    )


def test_fast_kernels_compute_gradients_of_trainable_weights():
    layer, inputs = nn.Linear(256, 256).eval(), sample_noise(3, 256)
    with use_fast_kernels(layer):
        layer(inputs).sum().backward()
    torch.testing.assert_close(layer.weight.grad, inputs.sum(0).expand(256, 256))


@pytest.mark.parametrize("is_trainable", [False, True])
def test_fast_kernels_match_default_kernels_under_autocast(is_trainable):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(256, 4, 512, activation=nn.GELU("tanh"), batch_first=True)
    layer, padding = layer.eval().requires_grad_(is_trainable), torch.arange(9) >= torch.tensor([[9], [4]])

    def run_layer(kernels):
        tokens = sample_noise(2, 9, 256).requires_grad_()
        with torch.autocast("cpu", torch.bfloat16), kernels:
            assert layer.linear1(tokens).dtype == torch.bfloat16
            output = layer(tokens, src_key_padding_mask=padding)
        leaves = [tokens, layer.self_attn.in_proj_weight] if is_trainable else [tokens]
        return output, *torch.autograd.grad((output * sample_noise(2, 9, 256, seed=1)).sum(), leaves)

    for actual_tensor, expected_tensor in zip(
        run_layer(use_fast_kernels(layer)), run_layer(nullcontext()), strict=True
    ):
        assert (actual_tensor - expected_tensor).norm() < 0.02 * expected_tensor.norm()
