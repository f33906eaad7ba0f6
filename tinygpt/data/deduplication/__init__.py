"""Finding repeated text, within a corpus and between its splits."""
