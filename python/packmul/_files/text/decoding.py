"""Reading a text file, however it was saved."""

import io
import sys
from pathlib import Path

_UNREMARKABLE = ("ascii", "utf-8", "utf-8-sig")


def read_text(path: Path, encoding: str | None = None) -> str:
    return decode_text(path.read_bytes(), path, encoding)


def decode_text(data: bytes, source: object, encoding: str | None = None) -> str:
    """The text, with no byte order mark, and with a line feed ending each line."""
    import chardet

    chosen = encoding or chardet.detect(data, max_bytes=len(data) + 1)["encoding"]
    if chosen is None:
        raise ValueError(f"{source} is not a text file; if it is one, give its --encoding")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), chosen).read().removeprefix("\ufeff")
    except UnicodeError as error:
        raise ValueError(f"{source} is not {chosen} text, or is damaged: {error}") from None
    if encoding and "\0" in text:  # as when wide characters are read as bytes
        raise ValueError(f"{source} is not {chosen} text: read as that, it has NUL characters")
    if not text or text.isspace():
        raise ValueError(f"{source} holds no text")
    if not encoding and chosen.lower() not in _UNREMARKABLE:
        print(f"packmul: reading {source} as {chosen}; --encoding sets another", file=sys.stderr)
    return text
