"""Drain a synthetic backlog with one tool, check what landed, and print one JSON line (Linux)."""

import argparse
import json
import os
import random
import resource
import select
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

IDEAL_MAKESPAN_S = (
    8  # seconds: the optimal makespan of every shape, at any number of workers
)


@dataclass
class Item:
    id: str
    sleep: float
    after: list["Item"] = field(default_factory=list)

    @property
    def path(self) -> str:
        return f"src/{self.id.lower()}.txt"

    @property
    def level(self) -> int:
        return 1 + max((p.level for p in self.after), default=0)

    @property
    def marker(self) -> str:
        needs = "needs=" + ",".join(p.path for p in self.after) if self.after else ""
        parts = (self.id, f"sleep={self.sleep}", f"write={self.path}", needs)
        return f"[job {' '.join(filter(None, parts))}]"


def generate_items(shape: str, workers: int, seed: int) -> list[Item]:
    """Generate items whose total work or longest path takes IDEAL_MAKESPAN_S."""
    rng = random.Random(seed)
    lanes = [[2, 2, 2, 2] for _ in range(workers)]
    if shape == "skewed":
        lanes = [[5, 1, 1, 1] for _ in lanes]
    elif shape == "graph":
        lanes = [rng.sample([1, 1, 1, 2, 3], 5) for _ in lanes]
    elif shape == "chain":
        lanes = [[1] * 4 for _ in lanes[1:]] + [[1] * IDEAL_MAKESPAN_S]
    plan = [(sum(lane[:i]), Item("", d)) for lane in lanes for i, d in enumerate(lane)]
    items = [item for _, item in plan]
    if shape == "graph":
        for start, item in plan:
            ended = [p for s, p in plan if s + p.sleep <= start]
            item.after = rng.sample(ended, min(len(ended), rng.randint(1, 2)))
    elif shape == "chain":
        for before, item in zip(
            items[-IDEAL_MAKESPAN_S:], items[1 - IDEAL_MAKESPAN_S :]
        ):
            item.after = [before]
    if (
        shape != "chain"
    ):  # the chain stays last in the file, after the independent items
        rng.shuffle(items)
    items.sort(key=lambda item: item.level)
    for n, item in enumerate(items, 1):
        item.id = f"J{n:02}"
    return items


def compute_greedy_makespan(items: list[Item], workers: int) -> float:
    """Makespan with no overhead and no knowledge of durations: longest path first, then file order."""
    depth = {item.id: 1 for item in items}
    for item in reversed(items):
        for p in item.after:
            depth[p.id] = max(depth[p.id], depth[item.id] + 1)
    pending = sorted(items, key=lambda item: -depth[item.id])
    ends: dict[str, float] = {}
    now = 0.0
    while len(ends) < len(items):
        ready = [
            i
            for i in pending
            if i.id not in ends
            and all(p.id in ends and ends[p.id] <= now for p in i.after)
        ]
        for item in ready[: workers - sum(end > now for end in ends.values())]:
            ends[item.id] = now + item.sleep
        now = min(end for end in ends.values() if end > now)
    return max(ends.values())


def build_tool_input(
    tool: str, items: list[Item], workers: int, agent: Path
) -> tuple[dict[str, str], list[str]]:
    """Return the input files and the arguments that make `tool` run `items`."""
    if tool == "ralphy":  # only the title reaches the prompt
        text = "".join(
            f'  - title: "{i.id} {i.marker}"\n    completed: false\n'
            f"    parallel_group: {i.level}\n"
            for i in items
        )
        return (
            {"tasks.yaml": "tasks:\n" + text},
            [
                "--yaml",
                "tasks.yaml",
                "--parallel",
                "--max-parallel",
                str(workers),
                "--no-browser",
            ],
        )
    if tool == "ralph-tui":
        stories = [
            {
                "id": i.id,
                "title": f"Write {i.path}",
                "description": i.marker,
                "priority": 2,
                "acceptanceCriteria": [],
                "passes": False,
                "dependsOn": [p.id for p in i.after],
            }
            for i in items
        ]
        return (
            {
                "prd.json": json.dumps(
                    {"name": "bench", "userStories": stories}, indent=2
                ),
                ".ralph-tui/config.toml": 'configVersion = "2.1"\nautoCommit = true\n',
            },
            [
                "run",
                "--prd",
                "prd.json",
                "--agent",
                "claude",
                "--headless",
                "--no-setup",
                "--no-notify",
                "--parallel",
                str(workers),
                "--direct-merge",
            ],
        )
    text = "".join(
        f"- [ ] {i.id} Write {i.path}\n  - touches: {i.path}\n"
        + (f"  - after: {', '.join(p.id for p in i.after)}\n" if i.after else "")
        + f"  {i.marker}\n"
        for i in items
    )
    return (
        {"BACKLOG.md": "## BENCH: Wave\n" + text},
        [
            "until",
            "--adapter",
            "claude",
            "--binary",
            str(agent),
            "--max-workers",
            str(workers),
            "--no-review",
        ],
    )


class Bench:
    """A scratch repo, a scratch HOME and an environment that inherits no variable."""

    def __init__(
        self, tool: str, binary: str, items: list[Item], workers: int, files: int
    ) -> None:
        if tool != "gbfleet" and any(name != "lo" for _, name in socket.if_nameindex()):
            sys.exit("run a peer inside a loopback-only network namespace")
        self.tool, self.items = tool, items
        self.root = Path(tempfile.mkdtemp(prefix="wave-"))
        self.repo, self.agent = self.root / "repo", self.root / "bin/claude"
        exe = Path(shutil.which(binary) or binary).absolute()
        input_files, args = build_tool_input(tool, items, workers, self.agent)
        self.command = [str(exe), *args]
        self.env = {
            "HOME": str(self.root / "home"),
            "TMPDIR": str(self.root / "home"),
            "PATH": f"{self.agent.parent}:{exe.parent}:/usr/bin:/bin:/usr/local/bin",
            "LANG": "C.UTF-8",
            "DO_NOT_TRACK": "1",
        }
        tree = {f"lib/d{n // 100}/f{n}.txt": f"file {n}\n" * 100 for n in range(files)}
        tree |= {"shared.txt": "value = 0\n", ".gitignore": ".ralph*\n", **input_files}
        tree["../home/.gitconfig"] = (
            "[user]\nname = Bench\nemail = bench@example.invalid\n[gc]\nauto = 0\n"
        )
        source = Path(__file__).with_name("agent.py").read_text()
        tree["../bin/claude"] = f"#!{sys.executable} -IS\n{source}"
        for name, text in tree.items():
            path = Path(os.path.normpath(self.repo / name))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        self.agent.chmod(0o755)
        for step in ("init -qb main", "add -A", "commit -qm base", "repack -adq"):
            self.run_git(*step.split())

    def run_git(self, *args: str) -> str:
        return subprocess.run(
            ["git", *args],
            cwd=self.repo,
            env=self.env,
            check=False,
            capture_output=True,
            text=True,
        ).stdout

    def start_tool(self, extra: list[str]) -> subprocess.Popen[bytes]:
        with (
            open(self.root / "stdout", "a") as out,
            open(self.root / "stderr", "a") as err,
        ):
            return subprocess.Popen(
                self.command + extra,
                cwd=self.repo,
                env=self.env,
                stdout=out,
                stderr=err,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )

    def read_landed_results(self) -> list[dict[str, Any]]:
        """What each item wrote, read from the committed tree where the tool lands work."""
        ref = "main"
        if self.tool == "gbfleet":
            report = (self.root / "stdout").read_text().splitlines() or ["{}"]
            ref = json.loads(report[-1]).get("landed_on") or ref
        texts = (self.run_git("show", f"{ref}:{item.path}") for item in self.items)
        return [json.loads(text) for text in texts if text]

    def sample_own_usage(self, pid: int, cpu: dict[int, float]) -> int:
        """The PSS in bytes of this process tree without git and agents. Updates `cpu`."""
        try:
            argv = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
            if Path(argv[0]).name.startswith("git") or argv[1:2] == ["-IS"]:
                return 0
            stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            rollup = (
                Path(f"/proc/{pid}/smaps_rollup")
                .read_text()
                .partition("Pss:")[2]
                .split()
            )
            child_pids = [
                int(k)
                for f in Path(f"/proc/{pid}/task").glob("*/children")
                for k in f.read_text().split()
            ]
        except OSError:
            return 0
        cpu[pid] = (int(stat[11]) + int(stat[12])) / os.sysconf("SC_CLK_TCK")
        return int(rollup[0] if rollup else 0) * 1024 + sum(
            self.sample_own_usage(k, cpu) for k in child_pids
        )


def get_children_cpu() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tool", required=True, choices=["ralphy", "ralph-tui", "gbfleet"]
    )
    parser.add_argument("--bin", required=True)
    parser.add_argument(
        "--shape", default="even", choices=["even", "skewed", "graph", "chain"]
    )
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--files", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=300)
    parser.add_argument(
        "--rerun",
        action="store_true",
        help="run the tool again while items keep landing",
    )
    parser.add_argument(
        "--keep", action="store_true", help="keep the scratch directory"
    )
    parser.add_argument(
        "extra", nargs="*", help="after --: more arguments for the tool"
    )
    args = parser.parse_args()
    items = generate_items(args.shape, args.workers, args.seed)
    bench = Bench(args.tool, args.bin, items, args.workers, args.files)
    cpu: dict[int, float] = {}
    memory: list[int] = []
    done: list[dict[str, Any]] = []
    start_time, makespan, total_cpu = time.time(), 0.0, 0.0
    while True:
        run_start, cpu_before = time.time(), get_children_cpu()
        child = bench.start_tool(args.extra)
        ended = os.pidfd_open(child.pid)
        while not select.select([ended], [], [], 0.2)[0]:
            memory.append(bench.sample_own_usage(child.pid, cpu))
            if time.time() - start_time > args.timeout:
                os.killpg(child.pid, signal.SIGKILL)
        makespan += time.time() - run_start
        child.wait()
        total_cpu += get_children_cpu() - cpu_before
        before, done = len(done), bench.read_landed_results()
        if not args.rerun or len(done) in (before, len(items)):
            break
    missed_prerequisite_count = sum(bool(d["missing"]) for d in done)
    correct = len(done) == len(items) and not missed_prerequisite_count
    # The median of three samples drops the sample in which a fork counts its parent twice.
    peak = max(
        (sorted(window)[1] for window in zip(memory, memory[1:], memory[2:])), default=0
    )
    starts, ends = (sorted(d[key] for d in done) for key in ("start", "end"))
    gaps = [start - end for start, end in zip(starts[args.workers :], ends)]
    print(
        json.dumps(
            {
                "tool": args.tool,
                "shape": args.shape,
                "workers": args.workers,
                "files": args.files,
                "extra": args.extra,
                "correct": correct,
                "exit": child.returncode,
                "items": len(items),
                "landed": len(done),
                "missed_prerequisites": missed_prerequisite_count,
                "makespan_s": round(makespan, 2),
                "ideal_s": compute_greedy_makespan(items, args.workers),
                "refill_gap_median_s": round(statistics.median(gaps), 3)
                if gaps
                else None,
                "first_start_s": round(min(d["start"] for d in done) - start_time, 2)
                if done
                else None,
                "peak_pss_mib": round(peak / 2**20),
                "supervisor_cpu_s": round(sum(cpu.values()), 2),
                "cpu_with_git_s": round(total_cpu - sum(d["cpu"] for d in done), 2),
            }
        )
    )
    if args.keep:
        print(f"kept {bench.root}", file=sys.stderr)
    else:
        shutil.rmtree(bench.root, ignore_errors=True)
    return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(main())
