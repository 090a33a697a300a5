"""Vocabulary files: one token a line, whose id is its line number from 0."""

import re

import numpy as np

from shmrt.cli.repeats import first_repeat
from shmrt.errors import CorruptDataError, DuplicateKeyError, InvalidArgumentError

_BYTE_ORDER_MARK = "\ufeff"


def read_tokens(data: bytes, encoding: str, file: str) -> tuple[list[str], list[str]]:
    """The tokens, and warnings. Each line is a token exactly as written, but for empty lines at the end."""
    remedy = "Save it as UTF-8, or name its encoding, as in --encoding utf-16 or --encoding cp1252."
    try:
        text = _with_plain_line_ends(data.decode(encoding)).removeprefix(_BYTE_ORDER_MARK).rstrip("\n")
    except LookupError:
        raise InvalidArgumentError(f"{encoding!r} is not the name of a text encoding.") from None
    except UnicodeDecodeError as error:
        line = _with_plain_line_ends(error.object[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise CorruptDataError(
            f"{file!r}, line {line}: byte 0x{error.object[error.start]:02x} is not valid {encoding}. {remedy}"
        ) from None
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise CorruptDataError(f"{file!r}, line {line}: a NUL shows that this is not {encoding} text. {remedy}")
    if not text:
        raise CorruptDataError(f"{file!r} is empty. A vocabulary has one token on each line.")
    tokens = text.split("\n")  # `splitlines` would also split at characters that are tokens in real vocabularies
    if repeat := first_repeat(np.fromiter(map(hash, tokens), np.int64, len(tokens)), tokens.__getitem__):
        line, first = repeat
        what = f"the token {tokens[line]!r:.80}" if tokens[line] else "an empty line"
        raise DuplicateKeyError(f"{file!r}, line {line + 1}: {what} repeats line {first + 1}. Remove one of them.")
    return tokens, _oddities(tokens, text)


def _with_plain_line_ends(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text) if "\r" in text else text


def _oddities(tokens: list[str], text: str) -> list[str]:
    """Lines that are valid but may be slips of an editor."""
    warnings = []
    if "" in tokens:
        warnings.append(f"Line {tokens.index('') + 1} is empty: it takes an id, as the token ''.")
    has_spaces = " " in text or "\t" in text
    if padded := [line for line, token in enumerate(tokens if has_spaces else (), 1) if token.strip(" \t") != token]:
        more = f", as on {len(padded) - 1:,} more" if len(padded) > 1 else ""
        warnings.append(
            f"The spaces around {tokens[padded[0] - 1]!r:.80} on line {padded[0]} are part of the token{more}."
        )
    return warnings
