"""How close a quantized model is to its float original: measuring it, and calibrating for it."""
