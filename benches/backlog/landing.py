"""Time the landing queue: sixteen one-second items, eight workers, and a five-second verify.

Prints one JSON line for a wave in which all pass, and one for a wave in which two items fail
only together. Exit 1 unless exactly the later of the two is retried.
"""

import json
import shutil
import sys
import time

from drain import Bench, Item

ITEMS, WORKERS, VERIFY_S = 16, 8, 5


def measure_wave(binary: str, has_conflict: bool) -> bool:
    items = [Item(f"J{n:02}", 1) for n in range(1, ITEMS + 1)]
    bench = Bench("gbfleet", binary, items, WORKERS, 100)
    log, first, second = bench.root / "stdout", items[2], items[12]
    pair_check = (
        f"! test -e {first.path} -a -e {second.path}" if has_conflict else "true"
    )
    start_time = time.time()
    bench.start_tool(
        ["--verify", f"sleep {VERIFY_S}; {pair_check}", "--headroom", "0"]
    ).wait()
    seconds = time.time() - start_time
    report = json.loads(log.read_text().splitlines()[-1])
    retried = [item["id"] for item in report["items"] if item["attempts"] > 1]
    serial = 1 + ITEMS * VERIFY_S
    figures = {
        "clash": has_conflict,
        "makespan_s": round(seconds, 2),
        "serial_s": serial,
    }
    print(
        json.dumps(
            {
                **figures,
                "landed": len(bench.read_landed_results()),
                "sent_back": retried,
            }
        )
    )
    shutil.rmtree(bench.root)
    return retried == ([second.id] if has_conflict else [])


if __name__ == "__main__":
    sys.exit(
        not (
            measure_wave(sys.argv[1], has_conflict=False)
            and measure_wave(sys.argv[1], has_conflict=True)
        )
    )
