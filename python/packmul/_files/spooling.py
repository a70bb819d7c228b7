"""Joining the exported slabs of a weight on disk, so that only one is ever in memory."""

import contextlib
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from packmul._files.slabs import Slab
from packmul._files.stores import Tensors
from packmul._files.target import Target


def spool(
    pieces: Iterable[Tensors], slabs: Sequence[Slab], target: Target, folder: Path
) -> Tensors:
    """The result lies in files of `folder` that vanish with it."""
    last = slabs[-1]
    if last is None:
        return next(iter(pieces))
    joined: Tensors = {}
    files: dict[str, tuple[IO[bytes], np.dtype[Any], tuple[int, ...]]] = {}
    with contextlib.ExitStack() as stack:
        for piece in pieces:
            if files and piece.keys() != {*files, *joined}:
                raise ValueError(f"{min(piece)}: its slabs are packed differently")
            for name, tensor in piece.items():
                if (whole := target.for_whole(name, tensor, last.stop)) is not None:
                    if joined.setdefault(name, whole).tobytes() != whole.tobytes():
                        raise ValueError(f"{name}: its slabs are packed differently")
                    continue
                if name not in files:
                    file = stack.enter_context(tempfile.TemporaryFile(dir=folder))
                    files[name] = file, tensor.dtype, tensor.shape[1:]
                if files[name][1:] != (tensor.dtype, tensor.shape[1:]):
                    raise ValueError(f"{name}: its slabs are packed differently")
                files[name][0].write(np.ascontiguousarray(tensor).view(np.uint8).data)
        for name, (filled, dtype, shape) in files.items():
            filled.flush()
            joined[name] = np.asarray(np.memmap(filled, dtype, "r")).reshape(-1, *shape)
    return joined
