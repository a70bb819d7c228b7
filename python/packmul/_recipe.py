"""Which format each weight of a model gets. Loading a model and rewriting files both ask here."""

import difflib
import enum
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from packmul import _core
from packmul._arrays import Array, as_numpy, to_core
from packmul._functions import quantize
from packmul._options import make_options
from packmul._tensor import QuantizedTensor

DEFAULT_FORMAT = "affine4"
DEFAULT_EMBEDDING_FORMAT = "affine8"
CALIBRATION_TOKENS = 8192  # of a text, and as many that the model samples
# The formats in which `search` gave both test models a lower KL divergence, and then ggml's, where
# it lowers the weights' error: see docs/quality.md.
SEARCHED_BY_DEFAULT = (
    *("affine2", "affine3", "affine4", "affine5", "affine6", "affine7", "affine8"),
    *("int2", "int3", "int4", "int5", "int6", "int7", "nf4"),
    *("fp4", "dynamic8", "mxfp4", "mxfp6_e2m3", "mxfp8_e4m3", "mxint4", "mxint8"),
    *("nvfp4", "fp8_e4m3", "fp8_e5m2"),
    *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"),
    *("iq4_nl", "iq4_xs"),
)

# A router's small errors change which experts run, and it is a tiny share of the bytes.
_ROUTERS = ("*.gate", "*.gate.*", "*.router", "*.router.*", "*.shared_expert_gate")
# These are small too, and are what fine-tuning trains whole.
_TASK_HEADS = ("score", "classifier", "classifier.*", "qa_outputs")
# Rows are padded to 32 codes, so narrower ones would hardly shrink.
_NARROWEST_ROW = 16


class Statistics(NamedTuple):
    """What is known of one matrix: the C++ library's `Statistics`."""

    inputs: tuple[Array, Array, Array]  # order, feedback and importance
    outputs: tuple[Array, Array] | None = None  # order and shares
    target: Array | None = None


class LayerKind(enum.Enum):
    LINEAR = "linear layer"
    EMBEDDING = "embedding"
    HEAD = "output head"
    EXPERTS = "stack of experts"


@dataclass(frozen=True)
class Choice:
    """The arguments of `quantize` for one weight."""

    format: str
    group_size: int | None = None
    method: str | None = None
    double_quant: bool = False
    axis: int | None = -1
    scale_rule: str | None = None
    rounding: str | None = None
    tensor_scale: float | None = None
    scale_dtype: str | None = None
    zero_point: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", _core.find_format(self.format).name)
        if self.axis not in (-1, None):
            raise ValueError(f"a layer's groups run along axis -1 or None, not {self.axis}")
        quantize(np.zeros((1, 1), np.float32), **vars(self))  # bad options fail before any work

    def apply(
        self, name: str, weight: Array, statistics: Callable[[int], Statistics | None] | None = None
    ) -> QuantizedTensor:
        """To calibrate, `statistics` gives those of each matrix of `weight`, by its index."""
        try:
            if statistics is None:
                q = quantize(weight, **vars(self))
            else:
                options = make_options(**{k: v for k, v in vars(self).items() if k != "format"})
                values = to_core(weight, "the weight")
                q = QuantizedTensor(
                    *_core.quantize_calibrated(values, self.format, options, statistics)
                )
        except (ValueError, TypeError) as error:
            raise type(error)(f"{name}: {error}") from None
        # Some formats can store a NaN, but no model can run with one.
        if _core.find_format(q.format).has_nan_scale and np.isnan(as_numpy(q.scales(), name)).any():
            index = np.argwhere(~np.isfinite(as_numpy(weight, name)))[0].tolist()
            raise ValueError(f"{name}: there is a NaN or Inf at index {index}")
        return q


@dataclass(frozen=True)
class Recipe:
    """Choices by role, with exceptions by glob over whole module names.

    Whichever of them is for a format in `searched` has its method replaced by `search`.
    """

    linear: Choice
    embedding: Choice | None
    skip: Sequence[str] = ()
    overrides: Mapping[str, str | Mapping[str, Any]] = field(default_factory=dict)
    searched: Collection[str] = ()
    embedding_is_named: bool = False  # by the user, so that no layout's mix changes it

    def __post_init__(self) -> None:
        for pattern in self.overrides:
            self._override(pattern)

    def choose(self, modules: Sequence[str], role: LayerKind, inputs: int) -> Choice | str:
        """The choice for a weight that `modules` share, or the reason that it stays in float."""
        for pattern in self.skip:
            if matches(pattern, modules):
                return f"skipped by '{pattern}'"
        if is_router(modules):
            return "a router"
        for pattern in self.overrides:
            if matches(pattern, modules):
                return self._final(self._override(pattern))
        if any(matches(pattern, modules) for pattern in _TASK_HEADS):
            return "a classifier's head"
        if inputs < _NARROWEST_ROW:
            return f"rows of {inputs} are too short to gain"
        if role in (LayerKind.LINEAR, LayerKind.EXPERTS):
            return self._final(self.linear)
        if self.embedding is None:
            return f"no format is set for the {role.value}"
        return self._final(self.embedding)

    def is_named(self, modules: Sequence[str], role: LayerKind | None) -> bool:
        """Whether the user gave this very weight its format."""
        if self.embedding_is_named and role in (LayerKind.EMBEDDING, LayerKind.HEAD):
            return True
        return any(matches(pattern, modules) for pattern in self.overrides)

    def skips(self, modules: Sequence[str]) -> bool:
        return any(matches(pattern, modules) for pattern in self.skip)

    def check_patterns(self, modules: Sequence[str]) -> None:
        check_patterns("skip", self.skip, modules)
        check_patterns("overrides", self.overrides, modules)

    def to_config(self) -> dict[str, Any]:
        """As the arguments of `PackmulConfig`."""
        return {
            "format": self.linear.format,
            "group_size": self.linear.group_size,
            "method": self._final(self.linear).method,
            "double_quant": self.linear.double_quant,
            "embedding_format": self.embedding and self.embedding.format,
            "skip": list(self.skip),
            "overrides": dict(self.overrides),
        }

    def _final(self, choice: Choice) -> Choice:
        return replace(choice, method="search") if choice.format in self.searched else choice

    def _override(self, pattern: str) -> Choice:
        given = self.overrides[pattern]
        settings: dict[str, Any] = {"format": given} if isinstance(given, str) else dict(given)
        known = [each.name for each in fields(Choice)]
        if unknown := [key for key in settings if key not in known]:
            raise ValueError(f"overrides: '{pattern}' sets {unknown[0]!r}; choose from {known}")
        return relative_to(self.linear, settings)


def relative_to(base: Choice, settings: Mapping[str, Any]) -> Choice:
    """`base` with changes. Its options carry over only to a format of the same family."""
    format = _core.find_format(settings.get("format", base.format))
    same_family = format.methods == _core.find_format(base.format).methods
    return replace(base if same_family else Choice(format.name), **settings)


def is_router(modules: Sequence[str]) -> bool:
    return any(matches(pattern, modules) for pattern in _ROUTERS)


def matches(pattern: str, modules: Iterable[str]) -> bool:
    return any(fnmatchcase(module, pattern) for module in modules)


def check_patterns(option: str, patterns: Iterable[str], modules: Sequence[str]) -> None:
    """A pattern that matches nothing is a typo, and would change the model without a word."""
    for pattern in patterns:
        if not matches(pattern, modules):
            tails = {"*." + module.rpartition(".")[2] for module in modules if "." in module}
            near = [f"{pattern}.*"] if matches(f"{pattern}.*", modules) else []
            near += difflib.get_close_matches(pattern, [*modules, *tails], n=1)
            hint = f" (did you mean '{near[0]}'?)" if near else ""
            raise ValueError(f"{option}: '{pattern}' matches no module that has a weight{hint}")


def as_patterns(patterns: str | Iterable[str] | None) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())


def check_precision(precision: str | None) -> str | None:
    if precision not in (None, "exact", "fast"):
        raise ValueError(f"precision must be 'exact', 'fast' or None, not {precision!r}")
    return precision
