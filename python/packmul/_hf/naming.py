"""From the names in a checkpoint to the names in a model."""

from collections.abc import Callable, Container
from typing import Any

HIDDEN = "_packmul_reads_this"


def parameter_names(
    model: Any, known: Container[str], conversions: list[Any] | None = None
) -> Callable[[str], str]:
    """Renames as Transformers does: by `conversions` or the model's own, then by its prefix."""
    # These can't be imported while Transformers is still importing its quantizers.
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    rules = get_model_conversion_mapping(model) if conversions is None else conversions
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    prefix = f"{model.base_model_prefix}."

    def rename(stored: str) -> str:
        renamed = stored
        for renaming in renamings:
            renamed, _ = renaming.rename_source_key(renamed)
        spellings = (s for n in (renamed, stored) for s in (n, prefix + n, n.removeprefix(prefix)))
        return next((name for name in spellings if name in known), renamed)

    return rename


def hiding(keys: Container[str]) -> Any:
    """A rule that renames `keys` to HIDDEN. A pattern for each would take quadratic time."""
    from transformers.core_model_loading import WeightRenaming

    class Hiding(WeightRenaming):
        def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
            return (HIDDEN, source_key) if source_key in keys else (source_key, None)

    return Hiding(HIDDEN, HIDDEN)
