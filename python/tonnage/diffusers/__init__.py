"""Tonnage for diffusers: `from_pretrained` of models and pipelines, fast, packed or in a budget."""

try:
    import diffusers  # noqa: F401
except ModuleNotFoundError as error:
    error.msg += "; install Tonnage with its extra [diffusers]"
    raise

from ._pretrained import from_pretrained

__all__ = ["from_pretrained"]
