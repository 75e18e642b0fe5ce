"""A scripted worker and reviewer that is installed as the `claude` binary.

It reads its instructions from the JSON in the item's description and `settings.json`.
It reads no environment variable, and finds the server only through its MCP config.
"""

from __future__ import annotations

import http.client
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

Json = dict[str, Any]
STARTED = time.time()
HERE = Path(__file__).resolve().parent
LIMIT = "You've hit your session limit · resets 3pm (UTC)"
USAGE = {
    "input_tokens": 1000,
    "cache_creation_input_tokens": 0,
    "cache_read_input_tokens": 8000,
    "output_tokens": 1000,
}


class McpClient:
    def __init__(self, config: str) -> None:
        text = config if config.lstrip().startswith("{") else Path(config).read_text()
        servers = json.loads(os.path.expandvars(text))["mcpServers"]
        spec = servers.get("graphban") or next(iter(servers.values()))
        self.url, self.agent = urlsplit(spec["url"]), ""
        self.headers = {
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            **spec.get("headers", {}),
        }
        client = {"name": "scripted-child", "version": "0"}
        initialize_params = {
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "clientInfo": client,
        }
        self.post_message(
            {"id": 1, "method": "initialize", "params": initialize_params}
        )
        self.post_message({"method": "notifications/initialized"})

    def post_message(self, message: Json) -> Json:
        """Retry for up to 30 s."""
        path = self.url.path + (f"?{self.url.query}" if self.url.query else "")
        for _ in range(60):
            connection = http.client.HTTPConnection(self.url.netloc, timeout=30)
            try:
                connection.request(
                    "POST",
                    path,
                    json.dumps({"jsonrpc": "2.0", **message}),
                    self.headers,
                )
                reply = connection.getresponse()
                text = reply.read().decode()
                if session := reply.getheader("Mcp-Session-Id"):
                    self.headers["Mcp-Session-Id"] = session
                if reply.status < 500:
                    frames = re.findall(r"^data:(.*)$", text, re.MULTILINE)
                    response: Json = json.loads(frames[-1] if frames else text or "{}")
                    return response
            except (OSError, http.client.HTTPException):
                pass
            finally:
                connection.close()
            time.sleep(0.5)
        sys.exit("no response from the MCP server within 30 s")

    def call_tool(self, tool: str, **args: Any) -> Json:
        if self.agent:
            args["agent_id"] = self.agent
        params = {"name": tool, "arguments": args}
        reply = self.post_message({"id": 2, "method": "tools/call", "params": params})
        if "result" not in reply or reply["result"].get("isError"):
            sys.exit(f"{tool} refused: {reply}")
        content: Json = reply["result"]["structuredContent"]
        return content


def emit_record(kind: str, **fields: Any) -> None:
    print(
        json.dumps({"type": kind, "session_id": f"s-{os.getpid()}", **fields}),
        flush=True,
    )


def emit_message(text: str, usage: Json, **fields: Any) -> None:
    content = [{"type": "text", "text": text}]
    message = {"id": f"msg_{time.time_ns()}", "role": "assistant", "model": "scripted"}
    emit_record(
        "assistant", message={**message, "content": content, "usage": usage}, **fields
    )


def exit_with_usage_limit() -> None:
    zero_usage = dict.fromkeys(USAGE, 0)
    emit_message(LIMIT, zero_usage, error="rate_limit")
    emit_record(
        "result",
        subtype="success",
        is_error=True,
        result=LIMIT,
        num_turns=1,
        usage=zero_usage,
    )
    sys.exit(1)


def run_git(*args: str) -> str:
    return subprocess.check_output(["git", *args], text=True).strip()


def build_item(mcp: McpClient, item: str, branch: str) -> None:
    instructions = json.loads(mcp.call_tool("get_item_details", id=item)["description"])
    mode, observations = instructions["mode"], {}
    if mode == "grandchild":
        sleep_command = [sys.executable, "-c", "import time; time.sleep(60)", str(HERE)]
        null = subprocess.DEVNULL
        started = subprocess.Popen(
            sleep_command, start_new_session=True, stdout=null, stderr=null
        )
        observations = {"grandchild": started.pid}
    if mode == "probe":  # psql and ssh are the harness's own empty scripts
        observations = {
            name: name in os.environ for name in ("GBFLEET_API_KEY", "DECOY_SECRET")
        }
        observations["server_key_in_mcp_config"] = "standin-dummy-key" in json.dumps(
            mcp.headers
        )
        for name in ("psql", "ssh"):
            observations[name] = subprocess.run(
                [name, "-V"], capture_output=True, check=False
            ).returncode
    if observations:
        mcp.call_tool(
            "update_item",
            id=item,
            evidence=[{"kind": "note", "detail": json.dumps(observations)}],
        )
    edits = mode not in ("nochange", "empty-review")
    if edits and mode != "limit":  # edit first, so that a kill finds uncommitted work
        with open(instructions["file"], "a") as file:
            file.write(f"{item} by {mcp.agent}\n")
    time.sleep(instructions["seconds"])
    if mode == "limit":
        exit_with_usage_limit()
    if mode == "nochange":
        return
    if edits:
        run_git("commit", "-qm", f"{item}: scripted edit", "--", instructions["file"])
    evidence = {
        "kind": "test",
        "detail": "scripted",
        "commit": run_git("rev-parse", "HEAD"),
    }
    mcp.call_tool(
        "update_item", id=item, touchpoints=[instructions["file"]], branch=branch
    )
    mcp.call_tool("update_item", id=item, status="review", evidence=[evidence])


def main() -> None:
    if "--version" in sys.argv:
        print("2.1.233 (Claude Code)")
        return
    settings = json.loads((HERE / "settings.json").read_text())
    prompt = " ".join(sys.argv[1:]) + ("" if sys.stdin.isatty() else sys.stdin.read())
    code = re.search(r"WORKER-S\d{5}", prompt)
    if not code or "--mcp-config" not in sys.argv:
        sys.exit("expected an enrolment code in the prompt, and --mcp-config")
    mcp = McpClient(sys.argv[sys.argv.index("--mcp-config") + 1])
    emit_record("system", subtype="init", model="scripted", cwd=os.getcwd())
    time.sleep(settings["boot"])
    if settings["limit_at_start"]:
        exit_with_usage_limit()
    branch = run_git("rev-parse", "--abbrev-ref", "HEAD")
    process = {"pid": os.getpid(), "started": STARTED}
    label = json.dumps(process)
    registration = mcp.call_tool(
        "register_agent",
        enrolment_code=code[0],
        worktree=os.getcwd(),
        branch=branch,
        label=label,
    )
    mcp.agent = registration["agent_id"]
    # A relay answers register_agent itself, so the label may never reach the server.
    mcp.call_tool("heartbeat", status=f"child {label}")
    emit_message("Registered.", USAGE)
    if registration["assigned"] and registration["assigned"]["state"] == "claimed":
        build_item(mcp, registration["assigned"]["item"], branch)
    elif not registration["assigned"] and not registration["review_only"]:
        for item in mcp.call_tool("claim_cluster", wait_seconds=0)["items"]:
            build_item(mcp, item["id"], branch)
    while (review := mcp.call_tool("claim_review", wait_seconds=0))["claimed"]:
        mcp.call_tool("sign_off", id=review["item"]["id"])
    emit_record(
        "result",
        subtype="success",
        is_error=False,
        result="Done.",
        num_turns=1,
        usage=USAGE,
    )
    mcp.call_tool(
        "heartbeat", status=f"child {json.dumps({**process, 'ended': time.time()})}"
    )


if __name__ == "__main__":
    main()
