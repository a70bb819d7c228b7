"""Reading a text file, however it was saved."""

import io
from pathlib import Path


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes(), path)


def decode_text(data: bytes, source: object) -> str:
    """The text, with no byte order mark, and with a line feed ending each line."""
    import chardet

    encoding = chardet.detect(data, max_bytes=len(data) + 1)["encoding"]
    if encoding is None:
        raise ValueError(f"{source} is not a text file")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeError as error:
        raise ValueError(f"{source} is damaged, or mixes encodings: {error}") from None
    if not text.strip():
        raise ValueError(f"{source} holds no text")
    return text
