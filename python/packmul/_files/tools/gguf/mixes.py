"""llama.cpp's mixes of types, such as Q4_K_M: which layers get more bits than the rest."""

import re
from dataclasses import dataclass

from packmul._files.tools.gguf.reading import block_of

# The usual format of each. Plain q3_k, q4_k and q5_k are those formats in every layer.
MIXES = {
    **{name: name for name in ("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q6_k")},
    **{name: name for name in ("iq4_nl", "iq4_xs")},
    **{name: name[:4] for name in ("q2_k_s", "q3_k_s", "q3_k_m", "q3_k_l")},
    **{name: name[:4] for name in ("q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m")},
    "mxfp4_moe": "mxfp4",
}
# For rows that are not whole blocks of 256.
_IN_SMALL_BLOCKS = {
    "q2_k": "q4_0",
    "q3_k": "q4_0",
    "q4_k": "q5_0",
    "q5_k": "q5_1",
    "q6_k": "q8_0",
    "iq4_xs": "iq4_nl",
}


def fitting(format: str, width: int) -> str | None:
    """`format`, or what llama.cpp puts in its place for rows of `width`."""
    choices = (format, _IN_SMALL_BLOCKS.get(format, format))
    return next((each for each in choices if width % block_of(each)[0] == 0), None)


@dataclass(frozen=True)
class Mix:
    name: str
    layers: int
    queries_per_key: int
    experts: int
    is_70b: bool

    def format_of(self, tensor: str, usual: str, is_head: bool) -> str:
        """`tensor` has its name in the file."""
        if is_head:
            return "q8_0" if usual in ("q8_0", "mxfp4") else "q6_k"
        if self.name == "mxfp4_moe":
            return usual if "_exps." in tensor else "q8_0"
        found = re.fullmatch(r"blk\.(\d+)\.(\w+?)(_exps)?\.weight", tensor)
        if not found or self.name not in MIXES:
            return usual
        layer, part = int(found[1]), found[2]
        if self.experts == 8 and part in ("attn_k", "attn_v"):
            return "q8_0"
        if part in ("attn_v", "attn_qkv"):
            format = self._for_values(layer) or usual
            return "q5_k" if self.is_70b and format in ("q3_k", "q4_k") else format
        if part == "ffn_down":
            return self._for_down(layer) or usual
        return (self._for_output() if part == "attn_output" else None) or usual

    def _is_favoured(self, layer: int) -> bool:
        """The first and last eighths, and every third layer between."""
        eighth = self.layers // 8
        return layer < eighth or layer >= 7 * self.layers // 8 or (layer - eighth) % 3 == 2

    def _for_values(self, layer: int) -> str | None:
        shared = self.queries_per_key >= 4
        return {
            "q2_k": "q4_k" if shared else "q3_k",
            "q2_k_s": "q4_k" if shared else None,
            "q3_k_m": "q5_k" if layer < 2 else "q4_k",
            "q3_k_l": "q5_k",
            "q4_k_s": "q5_k" if layer < 4 else None,
            **dict.fromkeys(("q4_k_m", "q5_k_m"), "q6_k" if self._is_favoured(layer) else None),
            **dict.fromkeys(("iq4_nl", "iq4_xs"), "q5_k" if shared else None),
        }.get(self.name)

    def _for_down(self, layer: int) -> str | None:
        early = layer < self.layers // 8
        return {
            "q2_k": "q3_k",
            "q2_k_s": "q4_k" if early else None,
            "q3_k_m": "q5_k" if layer < self.layers // 16 else "q4_k",
            "q3_k_l": "q5_k",
            **dict.fromkeys(("q4_k_m", "q5_k_m"), "q6_k" if self._is_favoured(layer) else None),
            **dict.fromkeys(("q4_k_s", "iq4_nl", "iq4_xs"), "q5_k" if early else None),
        }.get(self.name)

    def _for_output(self) -> str | None:
        if self.experts == 8:
            raised = ("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m", "iq4_nl", "iq4_xs")
            return "q5_k" if self.name in raised else None
        return {"q2_k": "q3_k", "q3_k_m": "q4_k", "q3_k_l": "q5_k"}.get(self.name)
