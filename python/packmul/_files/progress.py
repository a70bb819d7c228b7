import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm


def progress(total: int, unit: str, title: str | None = None) -> "tqdm[Any]":
    from tqdm import tqdm

    # In a log, the bar is drawn only every few seconds.
    pace: dict[str, Any] = {} if sys.stderr.isatty() else {"delay": 5, "mininterval": 5}
    return tqdm(desc=title, total=total, unit=unit, unit_scale=total > 999, leave=False, **pace)
