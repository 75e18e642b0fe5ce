"""Measure gbfleet when idle, on large inputs and in warm slots, and print Markdown tables.

Linux only. Its agents are shell commands, and it needs no network.
"""

import argparse
import json
import resource
import shlex
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from compare import print_table

# Items that start with H hang, P ask a question, and all others write a file at once.
AGENT = """case $GBFLEET_STEP.$GBFLEET_ITEM in
plan.*) printf 'BEGIN-PLAN\\n- [ ] N1 Start\\n  - touches: n1\\nEND-PLAN\\n' ;;
*.H*) exec sleep 600 ;;
*.P*) echo '{"blocked": "Which one?"}' ;;
*) echo done >"src/$GBFLEET_ITEM" ;;
esac"""
WORKER = ["--", "sh", "-c", AGENT]
WAVE = ["--no-review", "--headroom", "0"]
# Idle threads exit after ten seconds.
SETTLE_S, WATCH_S = 12, 10


def format_items(prefix: str, count: int, is_ordered: bool = False) -> str:
    def format_item(n: int) -> str:
        after = f"  - after: {prefix}{n // 2}\n" if is_ordered and n > 1 else ""
        fields = f"  - touches: src/{prefix}{n}\n{after}"
        return f"- [ ] {prefix}{n} Write part {n}\n{fields}  It must do its job.\n"

    return "".join(map(format_item, range(1, count + 1)))


class Repo:
    """A scratch repo and home. Its PATH holds no agent CLI."""

    def __init__(
        self, scratch_directory: Path, gbfleet: Path, files: dict[str, str]
    ) -> None:
        self.scratch_directory, self.gbfleet = (
            Path(tempfile.mkdtemp(dir=scratch_directory)),
            gbfleet,
        )
        self.root = self.scratch_directory / "repo"
        for name, text in {"src/.keep": "", **files}.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)
        for name in ("bin", "home"):
            (self.scratch_directory / name).mkdir()
        for name in ("git", "sh", "sleep", "cat", "grep", "mkdir", "test"):
            (self.scratch_directory / "bin" / name).symlink_to(
                shutil.which(name) or name
            )
        home = self.scratch_directory / "home"
        (home / ".gitconfig").write_text("[user]\nname = B\nemail = b@b.invalid\n")
        self.env = {"HOME": str(home), "TMPDIR": str(home)}
        self.env["PATH"] = str(self.scratch_directory / "bin")
        self.run_shell("git init -qb main")
        self.commit_all()

    def run_shell(self, script: str) -> None:
        subprocess.run(
            ["sh", "-ec", script],
            cwd=self.root,
            env=self.env,
            check=True,
            stdout=subprocess.DEVNULL,
        )

    def commit_all(self) -> None:
        self.run_shell("git add -A; git commit -qm change")

    def run_gbfleet(
        self, *arguments: str
    ) -> tuple[float, subprocess.CompletedProcess[str]]:
        start_time = time.perf_counter()
        result = subprocess.run(
            [self.gbfleet, *arguments],
            cwd=self.root,
            env=self.env,
            check=False,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        return time.perf_counter() - start_time, result

    def time_command(self, command: str, rounds: int = 1) -> str:
        """Return the median time. A final `--` is replaced by the agent's command."""
        arguments = shlex.split(command)
        arguments = [*arguments[:-1], *WORKER] if arguments[-1] == "--" else arguments
        runs = [self.run_gbfleet(*arguments) for _ in range(rounds)]
        seconds = statistics.median(seconds for seconds, _ in runs)
        code = runs[-1][1].returncode
        return format_milliseconds(seconds) + (f" (exit {code})" if code else "")

    @contextmanager
    def start_wave(self, hanging_count: int) -> Iterator[subprocess.Popen[bytes]]:
        """Start a wave, and wait until each worker runs an agent that hangs."""
        flags = [*WAVE, "--max-workers", str(hanging_count), *WORKER]
        wave = subprocess.Popen(
            [self.gbfleet, "until", *flags],
            cwd=self.root,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            while (
                len(list(self.scratch_directory.glob(LOGS + "/*-H*/stdout.log")))
                < hanging_count
            ):
                if wave.poll() is not None:
                    raise SystemExit("a wave ended before its agents had started")
                time.sleep(0.1)
            yield wave
        finally:
            wave.terminate()
            wave.wait()


LOGS = "home/.local/state/gbfleet/*/logs/*"
RepoFactory = Callable[[dict[str, str]], Repo]


def format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms"


def count_context_switches(pids: list[int]) -> int:
    """Sum the voluntary context switches of these processes' threads."""
    files = (f for pid in pids for f in Path(f"/proc/{pid}/task").glob("*/status"))
    texts = (file.read_text().partition("\nvoluntary_ctxt_switches:") for file in files)
    return sum(int(rest.split()[0]) for _, _, rest in texts)


def list_children(pid: int) -> list[int]:
    files = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for file in files for child in file.read_text().split()]


def measure_idle_wakeups(create_repo: RepoFactory) -> None:
    with create_repo({"BACKLOG.md": format_items("H", 8)}).start_wave(4) as wave:
        time.sleep(SETTLE_S)
        reapers = list_children(wave.pid)
        keepers = [keeper for reaper in reapers for keeper in list_children(reaper)]
        watched = {
            "Supervisor": [wave.pid],
            f"{len(keepers)} keepers and their reapers": keepers + reapers,
        }
        before = {name: count_context_switches(pids) for name, pids in watched.items()}
        time.sleep(WATCH_S)
        rows = {
            name: [str(count_context_switches(watched[name]) - n)]
            for name, n in before.items()
        }
    print_table([f"Wake-ups in {WATCH_S} s"], rows)


def measure_backlog_reading(create_repo: RepoFactory) -> None:
    sizes = (10_000, 100_000)
    repos = [
        create_repo({"BACKLOG.md": format_items("A", n, is_ordered=True)})
        for n in sizes
    ]
    command_lines = ("items", "items --json", "items --graph", "until --dry-run")
    rows = {
        f"`{it}`": [repo.time_command(it, 3) for repo in repos] for it in command_lines
    }
    print_table([f"{n:,} items" for n in sizes], rows)


def measure_drain(repo: Repo, count: int) -> list[str]:
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    seconds, result = repo.run_gbfleet("until", *WAVE, "--max-workers", "64", *WORKER)
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu
    states = [
        (it["state"], it["attempts"]) for it in json.loads(result.stdout)["items"]
    ]
    locks = sum(".lock" in it or "locked" in it for it in result.stderr.splitlines())
    landed = states.count(("landed", 1))
    return [
        *(format_milliseconds(it / count) for it in (seconds, cpu)),
        f"{landed} / {locks}",
    ]


def measure_instant_items(create_repo: RepoFactory) -> Repo:
    """Return the repo of the larger wave."""
    repos = {n: create_repo({"BACKLOG.md": format_items("A", n)}) for n in (100, 1000)}
    print_table(
        ["Time an item", "CPU an item", "Landed on attempt 1 / lock errors"],
        {f"{n:,} instant items": measure_drain(repo, n) for n, repo in repos.items()},
    )
    return repos[1000]


def create_rust_project(create_repo: RepoFactory) -> tuple[Repo, str]:
    package = '[package]\nname = "{}"\nversion = "0.1.0"\nedition = "2021"\n'.format
    repo = create_repo(
        {
            "BACKLOG.md": format_items("A", 3),
            ".gitignore": "target\n",
            "Cargo.toml": package("app") + '[dependencies]\ndep = { path = "dep" }\n',
            "src/lib.rs": "pub use dep::*;\n",
            "dep/Cargo.toml": package("dep"),
            "dep/src/lib.rs": "pub fn one() {}\n",
        }
    )
    sysroot = subprocess.check_output(["rustc", "--print", "sysroot"], text=True)
    repo.env["PATH"] += f":{sysroot.strip()}/bin:/usr/bin"
    repo.run_shell("cargo generate-lockfile -q --offline")
    return repo, 'echo 1 >"src/$GBFLEET_ITEM"; touch src/lib.rs; cargo test >&2'


def create_node_project(create_repo: RepoFactory) -> tuple[Repo, str]:
    scripts = {"test": "node -e \"require('dep')\""}
    repo = create_repo(
        {
            "BACKLOG.md": format_items("A", 3),
            ".gitignore": "node_modules\n",
            "package.json": json.dumps({"name": "app", "scripts": scripts}),
            "dep/package.json": json.dumps({"name": "dep", "version": "1.0.0"}),
            "dep/index.js": "",
        }
    )
    repo.env["PATH"] += f":{Path(shutil.which('npm') or '').parent}:/usr/bin"
    (repo.scratch_directory / "home/.npmrc").write_text(
        "offline=true\nupdate-notifier=false\n"
    )
    repo.run_shell("npm pack -s ./dep; npm install -s ./dep-1.0.0.tgz")
    return repo, 'echo 1 >"src/$GBFLEET_ITEM"; npm test >&2'


def measure_warm_slots(create_repo: RepoFactory) -> None:
    """Run three items sequentially, with the setup and verify that gbfleet infers."""
    rows = {}
    for name, program, project, cold_marker in (
        ("Rust", "rustc", create_rust_project, "Compiling dep"),
        ("Node", "npm", create_node_project, "added 1 package"),
    ):
        if not shutil.which(program):
            rows[name] = [f"no {program}", "", ""]
            continue
        repo, agent = project(create_repo)
        repo.commit_all()
        _, result = repo.run_gbfleet(
            "until", *WAVE, "--max-workers=1", "--", "sh", "-c", agent
        )
        landed = sum(
            it["state"] == "landed" for it in json.loads(result.stdout)["items"]
        )
        slots = len(
            list(repo.scratch_directory.glob("home/.local/state/gbfleet/*/slots/*"))
        )
        logs = (
            log.read_text() for log in repo.scratch_directory.glob(LOGS + "/*/std*.log")
        )
        rows[name] = [
            str(landed),
            str(slots),
            str(sum(cold_marker in it for it in logs)),
        ]
    print_table(["Items landed", "Slots", "Cold builds or installs"], rows)


@contextmanager
def start_mcp_server(repo: Repo) -> Iterator[Callable[..., str]]:
    """Yield a function that times one MCP tool."""
    with subprocess.Popen(
        [repo.gbfleet, "mcp", *WAVE, *WORKER],
        cwd=repo.root,
        env=repo.env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as server:

        def send_message(**message: Any) -> Any:
            assert server.stdin and server.stdout
            line = json.dumps({"jsonrpc": "2.0", **message})
            print(line, file=server.stdin, flush=True)
            return json.loads(server.stdout.readline()) if "id" in message else None

        def call_tool(tool: str, **arguments: Any) -> str:
            start_time, params = (
                time.perf_counter(),
                {"name": tool, "arguments": arguments},
            )
            reply = send_message(id=1, method="tools/call", params=params)["result"]
            refused = " (refused)" if reply.get("isError") else ""
            return format_milliseconds(time.perf_counter() - start_time) + refused

        client = {"name": "bench", "version": "0"}
        initialize_params = {"protocolVersion": "2025-06-18", "clientInfo": client}
        send_message(
            id=1, method="initialize", params={**initialize_params, "capabilities": {}}
        )
        send_message(method="notifications/initialized")
        yield call_tool


def time_each_command(repo: Repo, waiting_count: int) -> dict[str, str]:
    """Time each command while a second wave, with two parked items, runs three."""
    with (repo.root / "BACKLOG.md").open("a") as backlog:
        backlog.write(format_items("P", 2) + format_items("H", 3))
        backlog.write(
            format_items("W", waiting_count).replace("\n  It", "\n  - after: H1\n  It")
        )
    repo.commit_all()
    (repo.scratch_directory / "SPEC.md").write_text("Write one file.")
    times: dict[str, str] = {}

    def time_commands(*lines: str, rounds: int = 1) -> None:
        for line in lines:
            times[f"`{line.removesuffix(' --')}`"] = repo.time_command(line, rounds)

    with start_mcp_server(repo) as call_tool:

        def time_tool(name: str, **arguments: Any) -> None:
            times[f"MCP `{name}`"] = call_tool(name, **arguments)

        with repo.start_wave(3):
            time_commands("status", "show A1", "logs A1", "diff A1", "stats", rounds=3)
            time_commands("report", "report --markdown", "report --html ../page.html")
            for name in ("status", "report", "stats", "ps", "orphans"):
                time_tool(name)
            for name in ("show", "logs", "diff"):
                time_tool(name, item="A1")
            time_commands("pause", "say W1 Hello", "retry P1", "approve W1", "stop H2")
            time_tool("pause")
            time_tool("say", item="W1", words="Hello")
            time_tool("retry", item="P2")
            time_tool("approve", item="W1")
            time_tool("stop", item="H3")
            time_tool("set", max_workers=1)
            time_commands("set --max-workers 1", "resume")
            time_tool("resume")
            time_commands("add More --touches more", "stop", "wait")
        time_tool("until", max_workers=1)
        repo.run_gbfleet("stop")
        time_tool("wait")
    time_commands("doctor --", "surface", "gc --dry-run", "gc", "init")
    time_commands("plan ../SPEC.md --backlog NEW.md --", "ship add one .", "ship list")
    time_commands("fleet list", "completions bash", "man", "--help")
    return times


def measure_commands(create_repo: RepoFactory, large: Repo) -> None:
    small = create_repo({"BACKLOG.md": format_items("A", 5)})
    measure_drain(small, 5)
    small_times, large_times = (
        time_each_command(small, 5),
        time_each_command(large, 10_000),
    )
    print_table(
        ["5 landed, 10 open", "1,000 landed, 10,005 open"],
        {name: [small_times[name], large_times[name]] for name in small_times},
    )


def main() -> None:
    parts = {
        "idle": measure_idle_wakeups,
        "reading": measure_backlog_reading,
        "warm": measure_warm_slots,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gbfleet", required=True, type=Path)
    parser.add_argument("--only", action="append", choices=[*parts, "instant"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="scale-") as scratch_directory:

        def create_repo(files: dict[str, str]) -> Repo:
            return Repo(Path(scratch_directory), options.gbfleet.absolute(), files)

        for name in options.only or [*parts, "instant"]:
            if name in parts:
                parts[name](create_repo)
            else:
                measure_commands(create_repo, measure_instant_items(create_repo))


if __name__ == "__main__":
    main()
