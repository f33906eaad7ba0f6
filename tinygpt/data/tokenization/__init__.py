"""Training and applying tokenizers."""
