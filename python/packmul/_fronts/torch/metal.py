"""Launching Metal kernels through PyTorch. The C++ library has chosen everything about them."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from numpy.typing import NDArray

from packmul import _core

_kernels: dict[str, Any] = {}
_vouched = ContextVar("vouched", default=False)


def vouching(operation: Callable[..., None], *arguments: Any) -> None:
    """Call it with group sizes that are known to be good, so that they are not read back."""
    token = _vouched.set(True)
    try:
        operation(*arguments)
    finally:
        _vouched.reset(token)


class Buffers:
    """The tensors of one operation. Metal shows no addresses, so each gets a number instead: its
    place in a list, times 16, plus its misalignment."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._held: list[torch.Tensor] = []
        self._fault_word = 0
        self.allocate(16)  # number 0, for the buffers that a kernel will not touch

    def core(self) -> _core.Gpu:
        return _core.Gpu(self, None, 0)

    def address(self, tensor: torch.Tensor) -> int:
        if tensor.numel() == 0:
            return 0
        self._held.append(tensor)
        return 16 * (len(self._held) - 1) + int(tensor.storage_offset()) * tensor.itemsize % 16

    def allocate(self, size: int) -> int:
        return self.address(torch.empty(size, dtype=torch.uint8, device=self._device))

    def fault_word(self) -> int:
        """Without one, the library waits for the GPU to check ids and group sizes on the host."""
        if not _vouched.get():
            return 0
        self._fault_word = self._fault_word or self.allocate(4)
        return self._fault_word

    def read(self, host: NDArray[Any], address: int) -> None:
        torch.from_numpy(host).copy_(self._bytes(address)[: len(host)])

    def write(self, address: int, host: NDArray[Any]) -> None:
        self._bytes(address)[: len(host)].copy_(torch.from_numpy(host))

    def has_kernel(self, name: str) -> bool:
        return name in _kernels

    def compile(self, name: str, source: str) -> None:
        try:
            _kernels[name] = getattr(torch.mps.compile_shader(source), name)
        except (RuntimeError, SyntaxError) as error:
            raise RuntimeError(
                f"the metal kernel {name} did not compile. Run on the CPU instead, with .to('cpu') "
                f"or device_map='cpu', and report this with the output of `packmul selftest`:\n"
                f"{error}"
            ) from None

    def launch(
        self, name: str, blocks: int, threads: int, arguments: list[int], buffers: Sequence[int]
    ) -> None:
        tensors = [self._held[address // 16] for address in buffers]
        _kernels[name](arguments, *tensors, threads=blocks * threads, group_size=threads)

    def _bytes(self, address: int) -> torch.Tensor:
        tensor = self._held[address // 16].detach()
        # One element counts as contiguous with any stride, but can't then be seen as bytes.
        return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
