"""PyTorch's OpenMP runtime.

It is looked up through PyTorch's own library rather than linked, because a second copy means a
second pool at best and an abort on macOS. Without one, our own pool serves.
"""

import ctypes
import itertools
import time

import torch

from packmul import _core

_LIBRARY = ctypes.CDLL(torch._C.__file__)
_SET_COUNT = getattr(_LIBRARY, "omp_set_num_threads", None)


def share() -> None:
    """Run our loops on PyTorch's threads, which would otherwise spin while ours work."""
    entries = [getattr(_LIBRARY, name, None) for name in ("GOMP_parallel", "omp_get_max_threads")]
    addresses = [entry and ctypes.cast(entry, ctypes.c_void_p).value for entry in entries]
    if addresses[0] and addresses[1]:
        _core.share_threads(addresses[0], addresses[1])


class Interludes:
    """Picks the thread count for the few small operations between two steps of the decoder.

    All threads are quicker on an idle machine. On a busy one each operation waits milliseconds for
    a thread that has no core. So both are timed, and the slower is tried again now and then. Only
    the calling thread is affected.
    """

    _RETRY_EVERY = 32

    def __init__(self) -> None:
        self._usual = torch.get_num_threads()
        self._seconds = {self._usual: 0.0, 1: 0.0}
        self._begun = itertools.count(1)
        self._current: tuple[int, float] | None = None

    def begin(self) -> None:
        if _SET_COUNT is not None:
            pick = min if next(self._begun) % self._RETRY_EVERY else max
            self._current = pick(self._seconds, key=self._seconds.__getitem__), time.perf_counter()
            _SET_COUNT(self._current[0])

    def end(self) -> None:
        if _SET_COUNT is not None and self._current is not None:
            (count, start), self._current = self._current, None
            # A running mean, since on a busy machine some turns are quick all the same.
            taken = time.perf_counter() - start
            self._seconds[count] = 0.8 * (self._seconds[count] or taken) + 0.2 * taken
            _SET_COUNT(self._usual)
