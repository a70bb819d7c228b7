"""Reading a text file, however it was saved."""

import io
from pathlib import Path


def read_text(path: Path) -> str:
    """The text, with no byte order mark, and with a line feed ending each line."""
    import chardet

    data = path.read_bytes()
    encoding = chardet.detect(data, max_bytes=len(data) + 1)["encoding"]
    if encoding is None:
        raise ValueError(f"{path} is not a text file")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeError as error:
        raise ValueError(f"{path} is damaged, or mixes encodings: {error}") from None
    if not text.strip():
        raise ValueError(f"{path} holds no text")
    return text
