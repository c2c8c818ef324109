"""Runs the tonnage command, which is a compiled program inside the package."""

import os
import signal
import sys

from ._paths import PACKAGE


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that.
    os.execv(PACKAGE / "bin" / "tonnage", ["tonnage", *sys.argv[1:]])


if __name__ == "__main__":
    main()
