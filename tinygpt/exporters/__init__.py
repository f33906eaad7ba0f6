"""Models for other programs: stock transformers, GGUF and the Hub."""
