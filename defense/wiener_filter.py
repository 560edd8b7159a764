"""Closed-form initialization of the image encoder's first convolution with a Wiener filter."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..models.base import RetrievalModel
from ..models.introspection import find_first_call


def _find_first_layer(model: RetrievalModel, image: Tensor) -> tuple[nn.Module, Tensor] | None:
    """Return the first convolution or linear layer that `model` calls on `image`, and that layer's input."""
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear))
    return find_first_call(layers, lambda: model.encode_images(image[None]))


@torch.no_grad()
def apply_wiener_filter(model: RetrievalModel, images: Iterable[Tensor], sigma: float) -> bool:
    """Fold a Wiener filter for noise of std `sigma` into the first convolution. Return False if there is none to train.

    W becomes W C / (C + sigma^2), where C holds the second moments of the patches of `images`. A perturbation has
    equal power in all directions of a patch and a photo has almost none in most, which gradient descent learns slowly.
    """
    layer, moments, patch_count = None, 0, 0
    for image in images:
        layer, pixels = _find_first_layer(model, image) or (None, image)
        if not isinstance(layer, nn.Conv2d) or layer.weight.shape[1] != len(image) or not layer.weight.requires_grad:
            return False
        patches = F.unfold(pixels, layer.kernel_size, layer.dilation, stride=layer.kernel_size)[0]
        moments, patch_count = moments + (patches @ patches.T).double(), patch_count + patches.shape[1]
    if not isinstance(layer, nn.Conv2d):
        return False
    signal_power, eigenvectors = torch.linalg.eigh(moments / patch_count)
    noise_power = (sigma * len(model.preprocess.std) / sum(model.preprocess.std)) ** 2
    filter_matrix = (eigenvectors * (signal_power / (signal_power + noise_power))) @ eigenvectors.T
    layer.weight.copy_((layer.weight.flatten(1) @ filter_matrix.float()).view_as(layer.weight))
    return True
