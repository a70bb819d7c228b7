"""Texts to calibrate on, and texts of other kinds to judge on."""

import inspect
import re
import tarfile
from pathlib import Path
from pydoc_data.topics import topics

_PASSAGES = 16


def manual(characters: int) -> str:
    """Passages from all over the Python language reference."""
    text = " ".join(" ".join(topics[key] for key in sorted(topics)).split())
    starts = (i * len(text) // _PASSAGES for i in range(_PASSAGES))
    return "\n\n".join(text[start : start + characters // _PASSAGES] for start in starts)


def unlike() -> dict[str, str]:
    """Quotations from literature, a module of Python's library, and the GNU GPL."""
    literature = Path("/usr/share/games/fortunes/literature")
    if not literature.exists():
        raise SystemExit("this suite takes its prose from Debian's package fortunes-min")
    quotations = (
        re.sub(r"(?ms)^\s+--.*|_*[\b]+", "", q) for q in literature.read_text().split("\n%\n")
    )
    return {
        "prose": "\n".join(" ".join(each.split()) for each in quotations),
        "code": inspect.getsource(tarfile.TarFile),
        "legal": " ".join(Path("/usr/share/common-licenses/GPL-3").read_text().split()),
    }
