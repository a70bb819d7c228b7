"""The decoder in the place of a model's `forward`, for the length of one `generate`."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from packmul import _core
from packmul._fronts.torch.threads import Interludes
from packmul._hf.native import Borrowed


class _BadIndexError(ValueError, IndexError):
    pass


class Batch:
    """Each step is given whole sequences, and finds the cache that has read most of each. So beams
    may be reordered and copied without its being told."""

    def __init__(self, borrowed: Borrowed, runs_callbacks: bool) -> None:
        self._decoder, self._blueprint = borrowed.decoder, borrowed.blueprint
        self._caches: list[_core.Cache] = []  # for each row
        self._length = 0
        self._runs_callbacks = runs_callbacks
        self.interludes = Interludes()

    def forward(self, input_ids: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
        from transformers.modeling_outputs import CausalLMOutput

        self.interludes.end()
        # Clipped, an id that is out of range stays so.
        rows = list(input_ids.numpy().clip(-1, 2**31 - 1).astype(np.int32))
        self._length = input_ids.shape[1]
        if attention_mask is not None:
            rows = [
                row[seen] for row, seen in zip(rows, attention_mask.bool().numpy(), strict=True)
            ]
        keys = [row.tobytes() for row in rows]
        distinct = {key: index for index, key in enumerate(keys)}
        feeds = [self._feed(index, rows[index]) for index in distinct.values()]
        place = dict(zip(distinct, range(len(feeds)), strict=True))
        order = [place[key] for key in keys]
        self._caches = [feeds[i][0] for i in order]
        logits = np.empty((len(feeds), self._decoder.vocabulary), np.float32)
        try:
            self._decoder.forward(feeds, logits)
        except ValueError as error:  # as PyTorch's embeddings raise for a bad id or position
            raise _BadIndexError(str(error)) from None
        if not self._runs_callbacks:  # whose results might depend on the thread count
            self.interludes.begin()
        logits = logits if len(feeds) == len(rows) else logits[order]
        return CausalLMOutput(logits=torch.from_numpy(logits[:, None]))

    def _feed(self, index: int, row: NDArray[np.int32]) -> tuple[_core.Cache, Any, int]:
        best, shared = self._decoder.make_cache(), 0
        for cache in self._caches[index:] + self._caches[:index]:
            if (common := cache.common_prefix(row[:-1])) > shared:
                best, shared = cache, common
            if shared == len(row) - 1:
                break
        own = best.copy()
        own.truncate(shared)
        return own, row[shared:], 1

    def export(self, into: Any, dtype: torch.dtype) -> None:
        """Fills the cache that Transformers returns, so that a later call can go on from it."""
        heads, size = self._blueprint.model["kv_heads"], self._blueprint.model["head_size"]
        for layer in range(len(self._blueprint.layers)):
            both = torch.zeros(2, len(self._caches), heads, self._length, size, dtype=dtype)
            for row, cache in enumerate(self._caches):
                own = np.empty((2, heads, cache.length, size), np.float32)
                cache.read(layer, *own)
                both[:, row, :, -cache.length :] = torch.from_numpy(own)
            into.update(*both, layer)
