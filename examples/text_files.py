"""Reads text files as people save them: with a BOM, CRLF, in UTF-16 or a legacy encoding."""

import codecs
import os
import pathlib
import pydoc_data.topics
import unicodedata

import charset_normalizer
from absl import logging

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8",
}


def read_text(path: str | os.PathLike | None = None, encoding: str | None = None) -> str:
    """The text of `path` with "\\n" line ends, or Python's language reference for None.

    Unicode encodings are recognised. A legacy one is guessed, with a warning that names the guess,
    unless `encoding` is given. Raises ValueError, with a message for the user, for what is no text.
    """
    if path is None:
        return "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))
    try:
        data = pathlib.Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None
    encoding = encoding or _unicode_encoding(data) or _guess_legacy_encoding(data, path)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"encoding={encoding!r} is unknown. Try utf-8 or cp1252.") from None
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} text ({error}). Give its encoding.") from None
    if "\0" in text:
        raise ValueError(f"{path} is not plain text. Save it as a text file in UTF-8.")
    # Joined files have marks in the middle, and DOS tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").removesuffix("\x1a")
    if not text.strip():
        raise ValueError(f"{path} is empty. Give a file with text in it.")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text)


def _unicode_encoding(data: bytes) -> str | None:
    for marks, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(marks):
            return encoding
    # Without a mark, UTF-16 shows by the zero byte of its spaces, digits and line ends.
    even_zeros, odd_zeros = data[::2].count(0), data[1::2].count(0)
    if abs(even_zeros - odd_zeros) > max(len(data) / 50, 3):
        return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"
    try:
        data.decode("utf-8")
    except UnicodeDecodeError:
        return None
    return "utf-8"


def _guess_legacy_encoding(data: bytes, path: str | os.PathLike) -> str:
    best = charset_normalizer.from_bytes(data).best()
    if best is None or b"\0" in data:
        raise ValueError(f"{path} is not plain text. Save it as a text file in UTF-8.")
    # A few accents fit many code pages, and Windows' Western one is the commonest by far.
    few_accents = sum(byte > 127 for byte in data) < len(data) / 5
    western = few_accents and "\ufffd" not in data.decode("cp1252", errors="replace")
    encoding = "cp1252" if western else best.encoding
    logging.warning(
        "%s is not Unicode; reading it as %s. If wrong, give --encoding.", path, encoding
    )
    return encoding
