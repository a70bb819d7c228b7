"""What a config.json says that a language model computes, for the architectures that we run."""
