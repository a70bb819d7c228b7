"""From the names in a checkpoint to the names in a model."""

from collections.abc import Callable, Container
from typing import Any


def parameter_names(model: Any, known: Container[str]) -> Callable[[str], str]:
    """Renames as Transformers does: by the model's own rules, then by its base model's prefix."""
    # These can't be imported while Transformers is still importing its quantizers.
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    renamings = [t for t in get_model_conversion_mapping(model) if isinstance(t, WeightRenaming)]
    prefix = f"{model.base_model_prefix}."

    def rename(stored: str) -> str:
        renamed = stored
        for renaming in renamings:
            renamed, _ = renaming.rename_source_key(renamed)
        spellings = (s for n in (renamed, stored) for s in (n, prefix + n, n.removeprefix(prefix)))
        return next((name for name in spellings if name in known), renamed)

    return rename
