"""Sizes as text, in the forms that the command takes."""

import re

_SIZE = re.compile(r"(0|[1-9][0-9]*) *(?:([kmgtpe])(i?))?b?", re.IGNORECASE | re.ASCII)


def parse_size(text: str, what: str) -> int:
    """The bytes in such as "1500MB" or "8GiB". `what` names the argument in an error."""
    if not (found := _SIZE.fullmatch(text.strip())):
        raise ValueError(
            f'{what} is a whole number of bytes, with a unit if you like, such as "1500MB" or '
            f'"8GiB", and not {text!r}'
        )
    number, prefix, is_binary = found.groups()
    power = "kmgtpe".index(prefix.lower()) + 1 if prefix else 0
    return int(int(number) * (1024 if is_binary else 1000) ** power)
