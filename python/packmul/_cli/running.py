"""What the commands that run a model have in common."""

import sys

import torch
import transformers


def prepare(threads: int | None) -> None:
    if threads:
        torch.set_num_threads(threads)
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
