"""Run one `gbfleet until` wave against the stand-in and print one line of JSON. Linux only.

Arguments after `--` go to `gbfleet until` unchanged.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from standin import KEY, Json, Server, ServerState

MODES = [
    "ok",
    "grandchild",
    "nochange",
    "empty-review",
    "probe",
    "limit",
    "limit-at-start",
]
# The whole PATH, so that no real vendor CLI, gh, psql or ssh can be picked up.
PROGRAMS = [
    "git",
    "git-upload-pack",
    "git-receive-pack",
    "sh",
    "bash",
    "env",
    "cat",
    "ps",
    "uname",
]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--gbfleet",
        required=True,
        type=lambda path: os.path.abspath(shutil.which(path) or path),
    )
    add("--items", type=int, default=12)
    add("--files", type=int, default=50)
    add("--workers", type=int, default=4)
    add(
        "--seconds",
        default="3",
        help="build times, comma-separated, cycled over the items",
    )
    add(
        "--boot",
        type=float,
        default=0,
        help="seconds a child takes before it registers",
    )
    add(
        "--mode",
        choices=MODES,
        default="ok",
        help="of the first item; limit*: of every item",
    )
    add(
        "--fault",
        choices=["kill9", "sigint", "outage"],
        help="kill9 and sigint then rerun",
    )
    add(
        "--fault-after",
        type=int,
        default=3,
        help="inject the fault once this many children have registered",
    )
    add(
        "--pause",
        type=float,
        default=0,
        help="seconds between the signal and the rerun",
    )
    add(
        "--startup",
        type=int,
        metavar="N",
        help="only time --version and --dry-run, N times",
    )
    add("--timeout", type=float, default=80, help="for each supervisor run")
    add("--keep", action="store_true", help="keep the scratch directory")
    add("extra", nargs="*")
    return parser.parse_args()


class Scratch:
    """A repo with a bare origin, a private HOME and TMPDIR, and a minimal PATH."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.root = root = Path(tempfile.mkdtemp(prefix="gbwave-")).resolve()
        self.repo, self.origin, self.bin = (
            root / "repo",
            root / "origin.git",
            root / "bin",
        )
        for name in ("repo", "bin", "home", "tmp"):
            (root / name).mkdir()
        self.env = {
            "PATH": str(self.bin), "HOME": str(root / "home"), "TMPDIR": str(root / "tmp"),
            "LANG": "C.UTF-8", "GBFLEET_API_KEY": KEY, "DECOY_SECRET": "decoy",
        }  # fmt: skip
        for name in PROGRAMS:
            if found := shutil.which(name):
                (self.bin / name).symlink_to(found)
        child = Path(__file__).with_name("child.py").read_text()
        scripts = {
            "claude": f"#!{sys.executable} -IS\n{child}",
            "psql": "#!/bin/sh\n",
            "ssh": "#!/bin/sh\n",
        }
        for name, text in scripts.items():
            (self.bin / name).write_text(text)
            (self.bin / name).chmod(0o755)
        instructions = {
            "boot": args.boot,
            "limit_at_start": args.mode == "limit-at-start",
        }
        (self.bin / "settings.json").write_text(json.dumps(instructions))
        self.files = [
            f"src/d{n % 200}/f{n}.txt" for n in range(max(args.files, args.items))
        ]
        for name in self.files:
            (self.repo / name).parent.mkdir(parents=True, exist_ok=True)
            (self.repo / name).write_text(f"{name}\n" * 50)
        for command in (
            "init -q -b main", "config user.name bench", "config user.email bench@example.invalid",
            "config gc.auto 0", "add .", "commit -qm base", "repack -adq",
            "clone -q --bare . ../origin.git",
        ):  # fmt: skip
            self.run_git(*command.split())
        self.run_git("remote", "add", "origin", str(self.origin))
        self.run_git("fetch", "-q", "origin")
        self.run_git("remote", "set-head", "origin", "main")

    def run_git(self, *args: str) -> str:
        return subprocess.check_output(
            ["git", *args], cwd=self.repo, env=self.env, text=True
        )

    def filter_own_pids(self, pids: list[int]) -> list[int]:
        """Those of the reported pids that still run from this scratch directory."""
        return [pid for pid in pids if str(self.bin) in read_proc_file(pid, "cmdline")]


def read_proc_file(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def run_supervisor(
    argv: list[str], scratch: Scratch, timeout: float, on_poll: Callable[[int], None]
) -> Json:
    """Run until exit. CPU time is read from the zombie, which separates it from its children's."""
    log, start, peak, timed_out = (
        scratch.root / f"run-{time.time_ns()}",
        time.time(),
        0,
        False,
    )
    out, err = log.with_suffix(".out"), log.with_suffix(".err")
    with out.open("w") as stdout, err.open("w") as stderr:
        run = subprocess.Popen(
            argv,
            cwd=scratch.repo,
            env=scratch.env,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
        )
    while not os.waitid(os.P_PID, run.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if found := re.search(r"VmHWM:\s+(\d+)", read_proc_file(run.pid, "status")):
            peak = int(found[1])
        if time.time() - start > timeout:
            timed_out = True
            os.kill(run.pid, signal.SIGKILL)
        on_poll(run.pid)
        time.sleep(0.02)
    wall = time.time() - start
    fields = read_proc_file(run.pid, "stat").rpartition(")")[2].split()
    cpu = [int(ticks) / os.sysconf("SC_CLK_TCK") for ticks in fields[11:15]]
    try:
        report = json.loads(out.read_text().splitlines()[-1])
    except (IndexError, ValueError):
        report = {}
    report = report if "reason" in report else None
    return {
        "makespan_s": round(wall, 2), "exit": run.wait(), "timed_out": timed_out,
        "cpu_s": round(sum(cpu[:2]), 2), "children_cpu_s": round(sum(cpu[2:]), 2),
        "peak_rss_mb": round(peak / 1024, 1), "report": report,
        "stderr_tail": None if report else err.read_text().splitlines()[-1:],
    }  # fmt: skip


def list_children(state: ServerState) -> list[Json]:
    """One record for each child process that has registered."""
    return list(state.children.values())


def compute_timings(state: ServerState, start: float, workers: int) -> Json:
    """The k-th builder to end frees the slot that builder number workers + k fills."""
    builders = [child for child in list_children(state) if child["agent"]["built"]]
    starts = sorted(child["started"] for child in builders)
    ends = sorted(child["ended"] for child in builders if "ended" in child)
    gaps = [begin - end for begin, end in zip(starts[workers:], ends)]
    return {
        "first_child_s": round(starts[0] - start, 2) if starts else None,
        "last_done_s": round(state.last_done - start, 2) if state.last_done else None,
        "refill_gap_median_s": round(statistics.median(gaps), 2) if gaps else None,
        "starts_s": [round(begin - start, 1) for begin in starts],
    }


def measure_startup(argv: list[str], scratch: Scratch, times: int) -> Json:
    result = {}
    for name, command in (
        ("version", [argv[0], "--version"]),
        ("dry_run", [*argv, "--dry-run"]),
    ):
        samples = []
        for _ in range(times):
            start = time.perf_counter()
            subprocess.run(
                command,
                cwd=scratch.repo,
                env=scratch.env,
                capture_output=True,
                check=True,
            )
            samples.append(time.perf_counter() - start)
        result[f"{name}_median_ms"] = round(statistics.median(samples) * 1000, 1)
        result[f"{name}_min_ms"] = round(min(samples) * 1000, 1)
    return result


def measure_wave(args: argparse.Namespace, scratch: Scratch) -> Json:
    cycle = [float(seconds) for seconds in args.seconds.split(",")]
    instructions, slots = [], [0.0] * args.workers
    for n in range(args.items):
        mode = args.mode if n == 0 or args.mode == "limit" else "ok"
        instructions.append(
            {"file": scratch.files[n], "seconds": cycle[n % len(cycle)], "mode": mode}
        )
        slots[slots.index(min(slots))] += args.boot + instructions[-1]["seconds"]
    state = ServerState(instructions)
    server = Server(state)
    argv = [
        args.gbfleet, "until", "--repo", str(scratch.repo), "--server", server.url,
        "--project", "bench", "--adapter", "claude", "--binary", str(scratch.bin / "claude"),
        "--workspace", str(scratch.root / "workspace"), "--max-workers", str(args.workers),
        "--max-children", str(args.items * 3), *args.extra,
    ]  # fmt: skip
    if args.startup:
        return measure_startup(argv, scratch, args.startup)
    fault_time, is_injected = 0.0, False

    def inject_fault(pid: int) -> None:
        nonlocal fault_time, is_injected
        if (
            not args.fault
            or is_injected
            or len(list_children(state)) < args.fault_after
        ):
            return
        fault_time = fault_time or time.time() + 1.5
        if time.time() >= fault_time:
            is_injected = True
            if args.fault == "outage":
                server.down_until = time.time() + 10
            else:
                os.kill(pid, signal.SIGKILL if args.fault == "kill9" else signal.SIGINT)

    start, first = time.time(), None
    run = run_supervisor(argv, scratch, args.timeout, inject_fault)
    if is_injected and args.fault != "outage":
        first = {
            **run,
            "children_alive": len(
                scratch.filter_own_pids([c["pid"] for c in list_children(state)])
            ),
        }
        time.sleep(args.pause)
        run = run_supervisor(argv, scratch, args.timeout, inject_fault)
    items = list(state.items.values())
    evidence = [entry for item in items for entry in item["evidence"]]
    observations = [
        json.loads(e["detail"]) for e in evidence if e.get("detail", "").startswith("{")
    ]
    pids = [c["pid"] for c in list_children(state)] + [
        s["grandchild"] for s in observations if "grandchild" in s
    ]
    survivors = scratch.filter_own_pids(pids)
    for pid in survivors:
        os.kill(pid, signal.SIGKILL)
    log = ["log", "--format=", "--name-only", "--branches", "--not", "main"]
    pushed = set(scratch.run_git("-C", str(scratch.origin), *log).split())
    temporary = (scratch.root / "tmp").rglob("*")
    return {
        "ideal_s": max(slots), "ratio": round(run["makespan_s"] / max(slots), 2),
        **compute_timings(state, start, args.workers),
        "items": args.items, "items_done": sum(item["status"] == "done" for item in items),
        "items_pushed": sum(instruction["file"] in pushed for instruction in instructions),
        "statuses": Counter(item["status"] for item in items), "children": len(list_children(state)),
        "server_calls": sum(state.calls.values()), "calls": dict(state.calls.most_common()),
        "survivors": len(survivors), "seen": observations,
        "key_files_left": sum(KEY.encode() in p.read_bytes() for p in temporary if p.is_file()),
        "worktrees_left": scratch.run_git("worktree", "list").count("\n") - 1,
        "first_run": first, **run,
    }  # fmt: skip


def main() -> None:
    args = parse_options()
    # A background shell job ignores SIGINT, and the supervisor would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    scratch = Scratch(args)
    try:
        print(
            json.dumps(
                {
                    **measure_wave(args, scratch),
                    "scratch": str(scratch.root) if args.keep else None,
                }
            )
        )
    finally:
        if not args.keep:
            shutil.rmtree(scratch.root, ignore_errors=True)


if __name__ == "__main__":
    main()
