"""The self-test of `tinygpt check`."""
