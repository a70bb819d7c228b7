"""The checkpoints of mlx-lm, which arranges each architecture in its own way."""
