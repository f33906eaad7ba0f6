"""What runs around the training loop: checkpoints, processes, memory, time and callbacks."""
