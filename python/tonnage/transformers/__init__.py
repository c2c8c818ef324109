"""Tonnage for transformers: a `from_pretrained` that reads the weights at the link's speed."""

try:
    import transformers
except ModuleNotFoundError as error:
    error.msg += "; install Tonnage with its extra [transformers]"
    raise

if int(transformers.__version__.partition(".")[0]) < 5:
    raise ImportError(f"tonnage.transformers needs transformers 5, not {transformers.__version__}")

from ._pretrained import from_pretrained

__all__ = ["from_pretrained"]
