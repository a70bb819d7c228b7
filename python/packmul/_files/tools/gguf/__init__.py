"""The files of llama.cpp, which hold a model's settings and vocabulary beside its weights."""
