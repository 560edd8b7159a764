"""Attack, harden and measure vision-language retrieval models."""
