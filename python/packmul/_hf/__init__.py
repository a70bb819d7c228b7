"""The plug-in for Transformers."""
