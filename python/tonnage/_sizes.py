"""Sizes as text, in the forms that the command takes."""

import numbers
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


def checked_budget(budget: object, what: str = "budget") -> int:
    if isinstance(budget, str):
        return parse_size(budget, what)
    fault = f'{what} is a number of bytes, or text such as "8GiB", not {budget!r}'
    if not isinstance(budget, numbers.Real) or isinstance(budget, bool):
        raise TypeError(fault)
    if not 0 <= float(budget) < float("inf"):
        raise ValueError(fault)
    return int(budget)  # type: ignore[call-overload,no-any-return,unused-ignore]
