"""Adversarial image-caption pairs: the threat model, PGD, the word search, and the attacks composed from them."""

import lazy_loader

# The public names are listed in __init__.pyi and load on first use, so that settings import without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
