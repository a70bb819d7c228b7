"""Text in files: a model's tokenizer and chat template, and a user's corpus."""
