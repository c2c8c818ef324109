"""The releases of transformers that are tested. pyproject.toml allows the same ones."""

from .._warnings import warn

OLDEST, NEWEST = (5, 17), (5, 27)


def check_release(version: str) -> None:
    """An older release loads weights in another way. A newer one most often still works."""
    release = tuple(map(int, version.split(".")[:2]))
    tested = "{}.{} to {}.{}".format(*OLDEST, *NEWEST)
    if release < OLDEST:
        raise ImportError(
            f"tonnage.transformers needs transformers {tested}, not {version}; upgrade it, as "
            "installing Tonnage with its extra [transformers] does"
        )
    if release > NEWEST:
        warn(
            f"tonnage.transformers is tested with transformers {tested}, not {version}; upgrade "
            "Tonnage, or install one of those"
        )
