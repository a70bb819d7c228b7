"""Checkpoint files, read and written one tensor at a time, without PyTorch."""
