"""One function per command. Slow imports are lazy, so that --help and errors for invalid paths are immediate."""
