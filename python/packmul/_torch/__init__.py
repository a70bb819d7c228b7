"""PyTorch modules and parameters with packed weights. Nothing here imports Transformers."""
