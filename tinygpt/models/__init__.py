"""Loading and saving models, their stock layouts, adapters and integrity checks."""
