"""The generic training loop, its checkpoints and losses, and contrastive training on clean pairs."""
