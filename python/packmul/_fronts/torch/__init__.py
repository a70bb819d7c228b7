"""The front for PyTorch: registered operators, on every device."""

from packmul._fronts.torch import threads

threads.share()
