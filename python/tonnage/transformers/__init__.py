"""Tonnage for transformers: a fast `from_pretrained`, and Trainer's saves in the background."""

from ._releases import check_release

try:
    import transformers
except ModuleNotFoundError as error:
    error.msg += "; install Tonnage with its extra [transformers]"
    raise

check_release(transformers.__version__)

from ._pretrained import from_pretrained  # noqa: E402

__all__ = ["from_pretrained", "save_in_background"]


def save_in_background(trainer: "transformers.Trainer") -> None:
    """Makes a Trainer, of any subclass, go on training while its checkpoints are written.

    The files are Trainer's own. A folder called checkpoint-N is always whole, and an old one goes
    only once a newer one is. The next save, a callback's `on_save`, `load_best_model_at_end` and
    the end of `train` wait for the files, and raise the error of a save that has failed.

    A set-up that this can't serve, such as DeepSpeed, saves as before, with one warning.
    """
    from ._trainer import attach  # Trainer takes seconds to import.

    attach(trainer)
