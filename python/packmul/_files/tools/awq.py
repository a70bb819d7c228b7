"""The checkpoints of AutoAWQ."""

from collections.abc import Iterator
from dataclasses import replace

from packmul._files.architecture import DIVISORS, module_of
from packmul._files.reader import Entry, Reader, Settings, present, stems
from packmul._files.stores import Store
from packmul._files.weight import Weight


class AwqReader(Reader):
    method = layout = "awq"
    title = "AWQ"

    @classmethod
    def recognizes(cls, settings: Settings) -> bool:
        if not super().recognizes(settings):
            return False
        packing = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if packing != "gemm" or settings.get("backend") == "llm-awq":
            named = "llm-awq" if packing == "gemm" else packing
            raise ValueError(f"the model is AWQ in the {named} packing; packmul reads gemm")
        for key, only in (("bits", 4), ("zero_point", True)):
            if settings.get(key, only) != only:
                raise ValueError(
                    f"the model is AWQ with {key} = {settings[key]!r}, which is not read"
                )
        return True

    def entries(self, store: Store) -> Iterator[Entry]:
        whole_rows = self.settings.get("group_size") == -1
        options = {"group_size": -1 if whole_rows else self.whole_number("group_size", 128)}
        for module in stems(store, ".qweight", ".qzeros"):
            keys = {part: f"{module}.{part}" for part in ("qweight", "qzeros", "scales")}
            yield Entry(f"{module}.weight", present(store, keys), options)

    def unclaimed(self, store: Store, name: str) -> Weight:
        """Where no layer comes before an activation to take its scales, it divides by them."""
        weight = super().unclaimed(store, name)
        if name.endswith(".scales") and len(weight.shape) == 1:
            return replace(weight, name=module_of(name) + DIVISORS, rearranged=True)
        return weight
