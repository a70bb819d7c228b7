"""Language models on the C++ decoder. Nothing here imports PyTorch."""
