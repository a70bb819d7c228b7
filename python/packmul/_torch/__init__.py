"""Everything that imports PyTorch but not Transformers."""

from packmul._torch import threads

threads.share()
