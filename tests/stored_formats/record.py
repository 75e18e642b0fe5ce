"""Records the files that a gbfleet release stores. Usage: record.py GBFLEET_BINARY OUTPUT_DIRECTORY"""

import base64
import hashlib
import json
import os
import re
import shlex
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

TIMEOUT_SECONDS = 120
# Files that each wave recreates, and job directories that add no format to those of the other items.
OMITTED_PATHS = re.compile(
    r"/(stubs|blanks|\d+-(base|MERGED|SQUASHED|PARKED|\w+-1-verify)[\w-]*)(/|$)"
)

# Prints claude's stream-json format. The wrapper that starts it sets PROVIDER.
WORKER = r"""
case "$1" in --version) echo "9.9.9 (fake)"; exit ;; auth) exit ;; esac
cat >/dev/null
print_usage() {
    printf '{"type":"assistant","message":{"id":"m","usage":{"input_tokens":%s},"content":[]}}\n' "$1"
}
print_result() {
    printf '{"type":"result","subtype":"success","is_error":false,"usage":{"input_tokens":%s},"result":"%s"}\n' "$@"
}
print_error() { printf '{"type":"result","is_error":true,"api_error_status":%s,"result":"HTTP %s"}\n' $1 $1; exit 1; }
wait_for_release() {
    echo $$ >"$OUT/$GBFLEET_ITEM.pid"
    until [ -e "$OUT/$GBFLEET_ITEM.release" ] || [ ! -d "$OUT" ]; do sleep 0.05; done
}
case $PROVIDER in
unpaid) print_error 402 ;;
limited)
    printf '{"type":"rate_limit_event","rate_limit_info":{"status":"rejected","resetsAt":%s}}\n' $(($(date +%s) + 7200))
    print_error 429 ;;
esac
case ${GBFLEET_ITEM%-1}.$GBFLEET_STEP.$GBFLEET_ATTEMPT in
BUILT.review.*) wait_for_release ;;
*.review.*) print_result 10 '{\"verdict\": \"approve\", \"reason\": \"fine\"}' ;;
PARKED.* | STRANDED.build.1) echo "attempt $GBFLEET_ATTEMPT" >>$GBFLEET_ITEM.txt; : >broken; print_result 200 done ;;
STRANDED.*)
    rm broken; echo committed >committed.txt; git add -A; git commit -qm step
    echo modified >>STRANDED-1.txt; echo untracked >untracked.txt; print_usage 3000; wait_for_release ;;
RUNNING.*)
    echo before >RUNNING-1.txt; print_usage 40000; wait_for_release
    echo after >>RUNNING-1.txt; print_result 50000 'finished after the upgrade' ;;
EXITED.*) echo EXITED-1 >EXITED-1.txt; wait_for_release; print_result 600000 'finished with no supervisor' ;;
*) echo $GBFLEET_ITEM >$GBFLEET_ITEM.txt; print_result 100 done ;;
esac
"""


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"condition still false after {TIMEOUT_SECONDS} s")
        time.sleep(0.05)


def format_backlog(*item_ids: str) -> str:
    template = (
        "- [ ] {0} Write {0}.txt\n  Put the id in the file.\n  - touches: {0}.txt\n"
    )
    return "".join(template.format(item_id) for item_id in item_ids)


class Recorder:
    """A temporary root directory with the layout of `tests/it/support/fixture/`."""

    def __init__(self, binary: Path, root: Path, output_directory: Path) -> None:
        self.binary, self.root, self.output_directory = binary, root, output_directory
        self.state_directory = root / "home/.local/state/gbfleet"
        self.environment = {
            "HOME": f"{root}/home",
            "TMPDIR": f"{root}/tmp",
            "PATH": f"{root}/bin:/usr/bin:/bin",
            "GIT_CONFIG_NOSYSTEM": "1",
            "TZ": "UTC",
        }
        self.placeholders = {
            str(root): "@ROOT@",
            f"{socket.gethostname()}:repo": "recorder:repo",
        }
        output_directory.mkdir(parents=True)
        for name in ["repo", "home/.config/gbfleet", "out", "bin", "tmp"]:
            (root / name).mkdir(parents=True)
        (root / "home/.gitconfig").write_text(
            "[user]\nname = Test\nemail = test@example.invalid\n"
        )
        self.run_shell("git init -q -b main")

    def configure_providers(self, *names: str) -> None:
        for name in names:
            (self.root / "bin" / name).write_text(
                f"#!/bin/sh\nOUT={self.root}/out PROVIDER={name}\n{WORKER}"
            )
            (self.root / "bin" / name).chmod(0o755)
        fleet = "".join(
            f"[providers.{name}]\nadapter = 'claude'\nbinary = '{name}'\n"
            for name in names
        )
        (self.root / "home/.config/gbfleet/fleet.toml").write_text(fleet)

    def run_shell(self, script: str) -> str:
        return subprocess.check_output(
            ["sh", "-ec", script],
            cwd=self.root / "repo",
            env=self.environment,
            text=True,
        )

    def append_backlog(self, text: str) -> None:
        self.run_shell(
            f"printf %s {shlex.quote(text)} >>BACKLOG.md; git add -A; git commit -qm 'Add items'"
        )

    def start_gbfleet(self, *arguments: str) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [self.binary, *arguments], cwd=self.root / "repo", env=self.environment
        )

    def start_wave(self, *flags: str) -> subprocess.Popen[bytes]:
        return self.start_gbfleet(
            "until",
            f"--writable={self.root}/out",
            "--verify",
            "test ! -e broken",
            *flags,
        )

    def wait_for_job(self, item_id: str) -> Path:
        """Returns the job directory, once the worker is blocked in `wait_for_release`."""
        wait_until((self.root / f"out/{item_id}.pid").exists)
        return max(self.state_directory.glob(f"*/logs/*/*-{item_id}-*"))

    def kill_job(self, item_id: str) -> None:
        """Sends SIGKILL to the keeper and then to its worker, so that no `exit.json` is written."""
        worker_pid = int((self.root / f"out/{item_id}.pid").read_text())
        os.kill(int(self.run_shell(f"ps -o ppid= -p {worker_pid}")), signal.SIGKILL)
        os.kill(worker_pid, signal.SIGKILL)

    def release_job(self, item_id: str) -> None:
        job_directory = self.wait_for_job(item_id)
        (self.root / f"out/{item_id}.release").touch()
        wait_until((job_directory / "exit.json").exists)

    def write_output(self, name: str, text: str) -> None:
        for value, placeholder in self.placeholders.items():
            text = text.replace(value, placeholder)
        (self.output_directory / name).write_text(text)

    def dump_database(self, path: str, name: str) -> None:
        with closing(sqlite3.connect(self.root / path)) as database:
            self.write_output(name, "\n".join(database.iterdump()) + "\n")

    def dump_repository(self, path: str, name: str) -> None:
        self.write_output(
            f"{name}.fast-export",
            self.run_shell(f"git -C {self.root / path} fast-export --all"),
        )
        refs = self.run_shell(
            f"git -C {self.root / path} for-each-ref --format='%(objectname) %(refname)'"
        )
        self.write_output(f"{name}.refs", refs)

    def read_state_files(self) -> dict[str, dict[str, str]]:
        """Maps each path in the state directory to its type and content, except those that match OMITTED_PATHS."""
        files = {}
        for path in sorted(self.state_directory.rglob("*")):
            if OMITTED_PATHS.search(str(path)):
                continue
            if path.is_symlink():
                files[str(path)] = {"symlink": os.readlink(path)}
            elif path.is_fifo():
                files[str(path)] = {"fifo": ""}
            elif path.is_dir():
                if not any(path.iterdir()):
                    files[str(path)] = {"directory": ""}
            else:
                try:
                    files[str(path)] = {"text": path.read_text()}
                except UnicodeDecodeError:
                    files[str(path)] = {
                        "base64": base64.b64encode(path.read_bytes()).decode()
                    }
        return files

    def dump_files(self, files: dict[str, dict[str, str]], name: str) -> None:
        lines = [
            f"{json.dumps(path)}: {json.dumps(content)}"
            for path, content in files.items()
        ]
        self.write_output(name, "{\n" + ",\n".join(lines) + "\n}\n")


def record_local_wave(recorder: Recorder) -> None:
    recorder.configure_providers("limited", "unpaid", "working")
    recorder.append_backlog(format_backlog("MERGED-1"))
    recorder.start_wave("--max-workers", "1").wait()
    recorder.run_shell(
        "git merge -q --squash gbfleet/wave; git commit -qm 'Squash the whole wave'"
    )
    recorder.append_backlog(format_backlog("SQUASHED-1", "LANDED-1", "PARKED-1"))
    recorder.start_wave("--max-workers", "1").wait()
    recorder.run_shell(
        "git cherry-pick -n gbfleet/wave~1; git commit -qm 'Squash the first item'"
    )
    recorder.append_backlog(
        format_backlog("BUILT-1", "STRANDED-1", "RUNNING-1", "EXITED-1", "QUEUED-1")
    )
    recorder.append_backlog("  - after: RUNNING-1\n")
    recorder.start_gbfleet("say", "QUEUED-1", "Use tabs, not spaces").wait()
    supervisor = recorder.start_wave("--max-workers", "4")
    job_directory = [
        recorder.wait_for_job(f"{name}-1")
        for name in ["BUILT", "STRANDED", "EXITED", "RUNNING"]
    ][-1]
    # The journal's `launched` entries and the keepers' logs are written asynchronously.
    time.sleep(2)
    supervisor.kill()
    supervisor.wait()
    recorder.kill_job("BUILT-1")
    recorder.kill_job("STRANDED-1")
    recorder.release_job("EXITED-1")

    workspace = job_directory.parents[2]
    recorder.placeholders = {str(workspace): "@WORKSPACE@", **recorder.placeholders}
    # The name of a slot's pin is a digest of its absolute path.
    for slot in workspace.glob("slots/*"):
        digest = hashlib.sha256(
            len(bytes(slot)).to_bytes(8, "big") + bytes(slot)
        ).hexdigest()[:16]
        recorder.placeholders[digest] = f"@SLOT_{slot.name}_DIGEST@"
    recorder.dump_database("repo/.git/gbfleet/ledger.db", "ledger.sql")
    recorder.dump_repository("repo", "repo")
    files_before = recorder.read_state_files()
    recorder.dump_files(files_before, "files.json")

    # Byte 0 on `control` requests the current reading, as an adopting supervisor does.
    with open(job_directory / "news", "rb") as news:
        (job_directory / "control").write_bytes(b"\0")
        recorder.write_output(
            "keeper-news.txt", (news.readline() + news.readline()).decode()
        )
        recorder.release_job("RUNNING-1")
    changed = {
        path: file
        for path, file in recorder.read_state_files().items()
        if files_before.get(path) != file
    }
    recorder.dump_files(changed, "keeper-exit-files.json")


def record_shared_wave(recorder: Recorder) -> None:
    recorder.configure_providers("working")
    recorder.append_backlog(
        format_backlog("LANDED-1", "PARKED-1", "RUNNING-1", "QUEUED-1")
        + "  - after: RUNNING-1\n"
    )
    recorder.run_shell(
        "git clone -q --bare . ../remote.git; git remote add origin ../remote.git; git fetch -q"
    )
    recorder.environment["GBFLEET_LEDGER"] = f"sqlite:{recorder.root}/shared.db"
    supervisor = recorder.start_wave(
        "--max-workers", "2", "--lease", "10s", "--round", "night", "--budget", "50M"
    )
    with closing(sqlite3.connect(recorder.root / "shared.db")) as database:
        recorder.wait_for_job("RUNNING-1")
        query = "SELECT COUNT(*) FROM journal WHERE kind IN ('landed', 'parked')"
        wait_until(lambda: database.execute(query).fetchone() == (2,))
    job_directory = recorder.wait_for_job("RUNNING-1")
    recorder.start_gbfleet("say", "QUEUED-1", "Use tabs, not spaces").wait()
    wait_until(lambda: "RUNNING-1" in recorder.run_shell("git -C ../remote.git branch"))
    time.sleep(2)
    supervisor.kill()
    supervisor.wait()
    recorder.kill_job("RUNNING-1")
    recorder.placeholders = {
        str(job_directory.parents[2]): "@WORKSPACE@",
        **recorder.placeholders,
    }
    recorder.dump_database("shared.db", "shared.sql")
    recorder.dump_repository("remote.git", "remote")


def main() -> None:
    binary, output_directory = (Path(argument).resolve() for argument in sys.argv[1:])
    for name, record_wave in [
        ("local", record_local_wave),
        ("shared", record_shared_wave),
    ]:
        with tempfile.TemporaryDirectory(prefix="gbfleet-record-") as root:
            record_wave(Recorder(binary, Path(root).resolve(), output_directory / name))


if __name__ == "__main__":
    main()
