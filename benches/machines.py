"""Drains one backlog with one supervisor and then with several, over one Postgres and one remote.

Then it does so again while one supervisor is killed, one is frozen past its lease, and Postgres is restarted.
"""

import argparse
import json
import os
import pwd
import signal
import socket
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

TOKENS = 1000
LEASE = 6
WORKER = """#!/bin/sh
cat >/dev/null
sleep {seconds}
echo "$GBFLEET_ITEM" >"$GBFLEET_ITEM.txt"
echo '{{"usage": {{"tokens_in": {tokens}, "tokens_out": 0}}}}'
"""


class Postgres:
    def __init__(self, programs: Path, home: Path) -> None:
        self.programs, self.home = programs, home
        # Postgres refuses to run as root.
        self.user = pwd.getpwnam("nobody").pw_uid if os.geteuid() == 0 else os.geteuid()
        os.chown(home, self.user, -1)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port: int = probe.getsockname()[1]
        self.url = f"postgres://bench@127.0.0.1:{self.port}/postgres"
        self.run_program("initdb", "-U", "bench", "-A", "trust", "-E", "UTF8")

    def run_program(self, program: str, *arguments: str) -> None:
        command = [str(self.programs / program), "-D", "data", *arguments]
        subprocess.run(
            command,
            cwd=self.home,
            user=self.user,
            env={},
            check=True,
            stdout=subprocess.DEVNULL,
        )

    def start_server(self) -> None:
        self.run_program(
            "pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {self.port} -k ''"
        )

    def stop_server(self) -> None:
        self.run_program("pg_ctl", "stop", "-m", "immediate")


class Cluster:
    def __init__(
        self, scratch_directory: Path, options: argparse.Namespace, url: str
    ) -> None:
        self.scratch_directory, self.options = scratch_directory, options
        self.variables = {
            "HOME": str(scratch_directory / "home"),
            "PATH": os.environ["PATH"],
            "GBFLEET_LEDGER": url,
        }
        for directory in ("home", "first"):
            (scratch_directory / directory).mkdir(parents=True)
        (scratch_directory / "home/.gitconfig").write_text(
            "[user]\nname = Bench\nemail = bench@example.invalid\n"
        )
        items = (
            f"- [ ] A{n} Item {n}\n  - touches: A{n}.txt\n"
            for n in range(options.items)
        )
        (scratch_directory / "first/BACKLOG.md").write_text("".join(items))
        (scratch_directory / "worker").write_text(
            WORKER.format(seconds=options.seconds, tokens=TOKENS)
        )
        for command in (
            "init -q -b main",
            "add -A",
            "commit -qm Backlog",
            "clone -q --bare . ../remote.git",
        ):
            self.run_git("first", command)

    def run_git(self, directory: str, command: str) -> str:
        return subprocess.check_output(
            ["git", *command.split()],
            cwd=self.scratch_directory / directory,
            env=self.variables,
            text=True,
        )

    def start_supervisors(
        self, machines: int, *flags: str
    ) -> list[subprocess.Popen[bytes]]:
        # Large enough that every start passes the budget check.
        budget = (
            2 * self.options.items * TOKENS
            + machines * self.options.workers * 1_000_000
        )
        command = [
            self.options.gbfleet,
            "until",
            "--wave",
            self.scratch_directory.name,
            "--no-review",
            "--budget",
            str(budget),
        ]
        command += [
            "--max-workers",
            str(self.options.workers),
            *flags,
            "--reports-usage",
            "--",
            "sh",
        ]
        command += [str(self.scratch_directory / "worker")]
        for n in range(machines):
            self.run_git(".", f"clone -q remote.git clone{n}")
        self.start_time = time.monotonic()
        running = []
        for n in range(machines):
            with (
                open(self.scratch_directory / f"report{n}", "w") as report,
                open(self.scratch_directory / f"log{n}", "w") as log,
            ):
                clone = self.scratch_directory / f"clone{n}"
                running.append(
                    subprocess.Popen(
                        command,
                        cwd=clone,
                        env=self.variables,
                        stdout=report,
                        stderr=log,
                    )
                )
        return running

    def count_landings(self) -> Counter[str]:
        trailers = "--format=%(trailers:key=Gbfleet-Item,valueonly)"
        return Counter(
            self.run_git("remote.git", f"log {trailers} --branches=gbfleet/*").split()
        )

    def collect_results(self, running: list[subprocess.Popen[bytes]]) -> dict[str, Any]:
        exits = [supervisor.wait() for supervisor in running]
        seconds = time.monotonic() - self.start_time
        status = [
            self.options.gbfleet,
            "status",
            "--json",
            "--wave",
            self.scratch_directory.name,
        ]
        status_report = json.loads(
            subprocess.check_output(
                status, cwd=self.scratch_directory / "clone0", env=self.variables
            )
        )
        return {
            "seconds": round(seconds, 1),
            "exits": exits,
            "each_landed_once": self.count_landings()
            == Counter(f"A{n}" for n in range(self.options.items)),
            "tokens": status_report["spend"]["tokens"],
            "charged_by_machine": [
                machine["tokens"] for machine in status_report["machines"]
            ],
        }


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the wave made no progress within 300 s")
        time.sleep(0.2)


def run_with_faults(cluster: Cluster, postgres: Postgres) -> dict[str, Any]:
    running = cluster.start_supervisors(cluster.options.machines, "--lease", str(LEASE))
    killed, frozen = running[-2:]
    wait_until(lambda: cluster.count_landings().total() >= cluster.options.items // 8)
    killed.kill()
    frozen.send_signal(signal.SIGSTOP)
    time.sleep(2 * LEASE)
    frozen.send_signal(signal.SIGCONT)
    wait_until(
        lambda: cluster.count_landings().total() >= cluster.options.items * 5 // 8
    )
    postgres.stop_server()
    time.sleep(1)
    postgres.start_server()
    return cluster.collect_results(running)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gbfleet", required=True, type=os.path.abspath)
    parser.add_argument(
        "--postgres",
        required=True,
        type=Path,
        help="the directory with initdb and pg_ctl",
    )
    parser.add_argument("--items", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--machines", type=int, default=4)
    parser.add_argument("--workers", type=int, default=4, help="on each machine")
    parser.add_argument("--only", choices=["one", "several", "faults"])
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as home,
        tempfile.TemporaryDirectory() as scratch_directory,
    ):
        postgres, results = Postgres(options.postgres, Path(home)), {}
        postgres.start_server()
        try:
            for name in (
                [options.only] if options.only else ["one", "several", "faults"]
            ):
                cluster = Cluster(Path(scratch_directory) / name, options, postgres.url)
                if name == "faults":
                    results[name] = run_with_faults(cluster, postgres)
                else:
                    results[name] = cluster.collect_results(
                        cluster.start_supervisors(
                            1 if name == "one" else options.machines
                        )
                    )
                print(name, json.dumps(results[name]), flush=True)
        finally:
            postgres.stop_server()
    if not options.only:
        print(
            f"speed-up {results['one']['seconds'] / results['several']['seconds']:.2f}"
        )
    raise SystemExit(not all(result["each_landed_once"] for result in results.values()))


if __name__ == "__main__":
    main()
