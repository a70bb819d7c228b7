"""An ordinary checkpoint, with every packed weight decoded."""

from collections.abc import Mapping
from typing import Any

from packmul._files.target import Target
from packmul._recipe import LayerKind


class FloatTarget(Target):
    layout = "float"

    def refusal(self, name: str, role: LayerKind | None) -> str | None:
        return "as asked"

    def config(self, recorded: Mapping[str, Any], float_linears: list[str]) -> dict[str, Any]:
        return {}
