"""Run gbfleet and its peers on the same waves, alternating between them, and print Markdown tables of medians.

Linux only. Run it where there is no network but loopback: see docs/benchmarks.md.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

Run = dict[str, Any]

BACKLOG_WAVES = {
    "even": "--shape even",
    "skewed": "--shape skewed",
    "graph": "--shape graph",
    "chain": "--shape chain",
    "even, 20,000 files": "--shape even --files 20000",
}
# ralph-tui otherwise sleeps between items.
BEST_FLAGS = {"ralph-tui": "-- --delay 0"}
COSTS = {
    "Exit to next start, s": "refill_gap_median_s",
    "Peak PSS, MiB": "peak_pss_mib",
    "Own CPU, s": "supervisor_cpu_s",
    "CPU with git, s": "cpu_with_git_s",
}


def run_benchmark(script: str, *arguments: str) -> Run:
    command = [sys.executable, "-B", str(Path(__file__).parent / script), *arguments]
    line = subprocess.run(
        command, check=False, stdout=subprocess.PIPE, text=True
    ).stdout
    print(line, end="", file=sys.stderr)
    run: Run = json.loads(line)
    return run


def compute_median(runs: list[Run], key: str) -> float:
    return float(statistics.median(run[key] for run in runs))


def format_wave_time(runs: list[Run]) -> str:
    ratio = statistics.median(run["makespan_s"] / run["ideal_s"] for run in runs)
    warning = "" if all(run["correct"] for run in runs) else ", **wrong**"
    return f"{compute_median(runs, 'makespan_s'):.1f} s ({ratio:.2f}){warning}"


def print_table(columns: list[str], rows: dict[str, list[str]]) -> None:
    print("\n| | " + " | ".join(columns) + " |\n" + "|---" * (len(columns) + 1) + "|")
    for name, cells in rows.items():
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)


def compare_on_backlogs(
    tools: dict[str, str], waves: list[str], seeds: list[str]
) -> None:
    runs: dict[tuple[str, str], list[Run]] = {}
    for wave in waves:
        for seed in seeds:
            for tool, binary in tools.items():
                flags = (
                    f"--seed {seed} {BACKLOG_WAVES[wave]} {BEST_FLAGS.get(tool, '')}"
                )
                run = run_benchmark(
                    "backlog/drain.py", "--tool", tool, "--bin", binary, *flags.split()
                )
                runs.setdefault((wave, tool), []).append(run)
    print_table(
        list(tools),
        {
            wave: [format_wave_time(runs[wave, tool]) for tool in tools]
            for wave in waves
        },
    )
    costs = {
        f"{name} ({waves[0]})": [
            f"{compute_median(runs[waves[0], tool], key):.3g}" for tool in tools
        ]
        for name, key in COSTS.items()
    }
    print_table(list(tools), costs)


def compare_on_graphban(tools: dict[str, str], rounds: int) -> None:
    runs: dict[str, list[Run]] = {tool: [] for tool in tools}
    for _ in range(rounds):
        for tool, binary in tools.items():
            run = run_benchmark(
                "graphban/wave.py", "--gbfleet", binary, "--items", "12"
            )
            runs[tool].append(
                {**run, "correct": run["items_done"] == run["items_pushed"] == 12}
            )
    print_table(
        list(tools), {"Graphban": [format_wave_time(runs[tool]) for tool in tools]}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gbfleet", required=True)
    for peer in ("ralphy", "ralph-tui", "graphban-fleet"):
        parser.add_argument(f"--{peer}", dest=peer, metavar="PROGRAM")
    parser.add_argument("--seeds", default="11,12,13", help="one round for each seed")
    parser.add_argument("--only", action="append", choices=[*BACKLOG_WAVES, "Graphban"])
    options = vars(parser.parse_args())
    seeds, waves = (
        options["seeds"].split(","),
        options["only"] or [*BACKLOG_WAVES, "Graphban"],
    )

    def select_tools(*peers: str) -> dict[str, str]:
        return {tool: options[tool] for tool in ("gbfleet", *peers) if options[tool]}

    if backlogs := [wave for wave in waves if wave in BACKLOG_WAVES]:
        compare_on_backlogs(select_tools("ralphy", "ralph-tui"), backlogs, seeds)
    if "Graphban" in waves:
        compare_on_graphban(select_tools("graphban-fleet"), len(seeds))


if __name__ == "__main__":
    main()
