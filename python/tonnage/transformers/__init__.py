"""Tonnage for transformers: a `from_pretrained` that reads the weights at the link's speed."""

from ._releases import check_release

try:
    import transformers
except ModuleNotFoundError as error:
    error.msg += "; install Tonnage with its extra [transformers]"
    raise

check_release(transformers.__version__)

from ._pretrained import from_pretrained  # noqa: E402

__all__ = ["from_pretrained"]
