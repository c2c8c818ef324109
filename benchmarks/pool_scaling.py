"""How a pool's time grows with its blocks and its holes. Takes the command, and a device."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from figures import print_figure

PAGE = 2 << 20


def seconds(count: int, size: int, is_limited: bool) -> float:
    """Frees every other block, and then asks for blocks that fit none of the holes."""
    lines = [
        "op,id,bytes",
        *(f"a,{at},{size}" for at in range(count)),
        *(f"f,{at}," for at in range(0, count, 2)),
        *(f"a,x{at},{2 * size}" for at in range(count // 4)),
    ]
    limit = ["--limit", str(count * size + 2 * PAGE)] * is_limited
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.csv")
        trace.write_text("\n".join(lines))
        command = [sys.argv[1], "replay", str(trace), "--device", sys.argv[2], "--json", *limit]
        return float(json.loads(subprocess.check_output(command))["seconds"])


def main() -> None:
    for what, size, is_limited in ("blocks", 1_200_000, False), ("blocks, at a limit", PAGE, True):
        for count in (2_000, 20_000) if sys.argv[2] == "cpu" else (500, 5_000):
            work = f"Make holes among {count:,} {what} ({sys.argv[2]})"
            print_figure(work, "Tonnage", [1e3 * seconds(count, size, is_limited)], "ms")


if __name__ == "__main__":
    main()
