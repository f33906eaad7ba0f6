"""Files on disk: atomic writes, the cache, run directories and migrations."""
