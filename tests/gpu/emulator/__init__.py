"""Runs the GPU kernels, and the code that launches them, with no GPU."""
