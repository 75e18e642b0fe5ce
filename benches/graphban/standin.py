"""A small in-memory stand-in for a Graphban server, on loopback only.

It answers what `gbfleet until`, a worker and a reviewer call, and nothing else. It is a
benchmark fixture, not a statement of the real server's contract.
"""

from __future__ import annotations

import json
import threading
import time
from collections import Counter
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]
KEY = "standin-dummy-key"
PRESENCE_TTL = 150
TOOLS = {
    "get_context": "",
    "register_agent": "enrolment_code label role_hint worktree branch capabilities",
    "fleet_status": "",
    "propose_allocation": "",
    "collision_clusters": "prd_id holds",
    "search_items": "status query tags fields limit",
    "get_item_details": "id",
    "related_work": "id",
    "delegate": "id lane tier agent_id note seat wave scope",
    "mint_enrolment": "agent_id role wave review_only scope",
    "retire_wave": "wave",
    "heartbeat": "agent_id id status",
    "claim_cluster": "agent_id wait_seconds",
    "update_item": "id agent_id status branch touchpoints evidence blocker",
    "release_item": "id agent_id",
    "claim_review": "agent_id wait_seconds",
    "sign_off": "id agent_id evidence",
}


class ToolError(Exception):
    """Arguments: a code and a message. Sent as HTTP 200 with isError."""


class ServerState:
    """One method for each tool. Each item touches its own file, so each is its own cluster."""

    def __init__(self, instructions: list[Json]) -> None:
        self.items: dict[str, Json] = {}
        self.seats: dict[str, Json] = {}
        self.agents: dict[str, Json] = {}
        # By pid and start time, as a retried item has several children under one agent.
        self.children: dict[tuple[int, float], Json] = {}
        self.calls: Counter[str] = Counter()
        self.last_done = 0.0
        for n, instruction in enumerate(instructions, 1):
            self.items[f"B-{n}"] = {
                "id": f"B-{n}", "title": f"Edit {instruction['file']}", "status": "next",
                "description": json.dumps(instruction), "touchpoints": [instruction["file"]],
                "prd_id": "P-1", "tags": [], "blocker": "", "branch": "", "evidence": [],
                "claimed_by": None, "built_by": None, "review_claimed_by": None,
            }  # fmt: skip

    def call_tool(self, tool: str, args: Json) -> Json:
        self.calls[tool] += 1
        if tool not in TOOLS:
            raise ToolError("not_found", f"no tool named {tool}")
        if agent := self.agents.get(args.get("agent_id", "")):
            agent["last_seen"] = time.time()
        reply: Json = getattr(self, tool)(args)
        return reply

    def _get_item(self, args: Json) -> Json:
        if args.get("id") not in self.items:
            raise ToolError("not_found", f"no item {args.get('id')}")
        return self.items[args["id"]]

    def _get_agent(self, args: Json) -> Json:
        if args.get("agent_id") not in self.agents:
            raise ToolError("validation", "agent_id is not registered")
        return self.agents[args["agent_id"]]

    def _list_ready_items(self) -> list[Json]:
        return [
            i for i in self.items.values() if i["status"] == "next" and not i["blocker"]
        ]

    def _claim_item(self, item: Json, agent: Json) -> None:
        item.update(status="in_progress", claimed_by=agent["id"], built_by=agent["id"])
        item["branch"] = agent["branch"] or item["branch"]
        agent["built"].append(item["id"])

    def _create_seat(self, item: str | None, review_only: bool) -> Json:
        n = len(self.seats) + 1
        code = f"WORKER-S{n:05}"
        self.seats[code] = {"id": f"seat-{n}", "item": item, "review_only": review_only}
        return {
            "enrolment_code": code,
            "enrolment_id": f"seat-{n}",
            "bound_only": False,
        }

    def get_context(self, _: Json) -> Json:
        return {
            "project_id": "bench",
            "gitops": {"base_branch": {"source": "unmeasured"}},
        }

    def register_agent(self, args: Json) -> Json:
        seat: Json = {}
        if code := args.get("enrolment_code"):
            seat = self.seats.get(code, {})
            if not seat or seat.get("used"):
                raise ToolError("unauthorized", "unknown or spent enrolment code")
            seat["used"] = True
        role, name = "worker" if seat else "planner", f"A-{len(self.agents) + 1}"
        agent = self.agents[name] = {
            "id": name, "agent_id": name, "active_role": role, "eligible_roles": [role],
            "label": args.get("label", ""), "worktree": args.get("worktree", ""),
            "branch": args.get("branch", ""), "enrolment_id": seat.get("id"),
            "review_only": seat.get("review_only", False), "tools_off_limits": [],
            "registered_at": datetime.now(UTC).isoformat(),
            "last_seen": time.time(), "assigned": None, "built": [],
        }  # fmt: skip
        if item := self.items.get(seat.get("item") or ""):
            is_free = item in self._list_ready_items()
            if is_free:
                self._claim_item(item, agent)
            agent["assigned"] = {
                "item": item["id"],
                "state": "claimed" if is_free else "taken",
            }
        return agent

    def fleet_status(self, _: Json) -> Json:
        rows = []
        for agent in self.agents.values():
            is_live = time.time() - agent["last_seen"] < PRESENCE_TTL
            holdings = [
                {
                    "id": item["id"],
                    "hold": hold,
                    "phase": "building" if is_live else "stale",
                }
                for item in self.items.values()
                for hold, field in (
                    ("build", "claimed_by"),
                    ("review", "review_claimed_by"),
                )
                if item[field] == agent["id"]
            ]
            rows.append(
                {
                    **agent,
                    "state": "working" if is_live else "offline",
                    "holdings": holdings,
                }
            )
        return {
            "agents": rows,
            "presence_ttl_seconds": PRESENCE_TTL,
            "heartbeat_interval_seconds": PRESENCE_TTL // 3,
        }

    def propose_allocation(self, _: Json) -> Json:
        """An empty mapping means no recommendation, so the server never throttles the wave."""
        return {
            "workers": len(self._list_ready_items()),
            "reviewers": 0,
            "mapping": [],
            "rationale": "",
        }

    def collision_clusters(self, args: Json) -> Json:
        clusters = [
            {"items": [i["id"]], "areas": i["touchpoints"], "held_by": []}
            for i in self._list_ready_items()
            if args.get("prd_id") in (None, i["prd_id"])
        ]
        return {"clusters": clusters, "total": len(clusters), "holds": []}

    def search_items(self, args: Json) -> Json:
        rows = [
            i
            for i in self.items.values()
            if args.get("status") in (None, i["status"])
            and args.get("query", "") in i["title"] + i["blocker"]
            and set(args.get("tags", [])) <= set(i["tags"])
        ]
        return {"results": rows, "total": len(rows), "has_more": False}

    def get_item_details(self, args: Json) -> Json:
        brief = {
            "lane": {"value": "backend"},
            "tier": {"value": "cheap"},
            "blocked_by": [],
        }
        return {**self._get_item(args), "brief": brief}

    def related_work(self, _: Json) -> Json:
        return {"results": []}

    def delegate(self, args: Json) -> Json:
        if self._get_item(args) not in self._list_ready_items():
            raise ToolError("conflict", f"{args['id']} is not ready")
        return self._create_seat(args["id"], False)

    def mint_enrolment(self, args: Json) -> Json:
        return self._create_seat(None, bool(args.get("review_only")))

    def retire_wave(self, _: Json) -> Json:
        return {"seats_revoked": 0}

    def heartbeat(self, args: Json) -> Json:
        agent = self._get_agent(args)
        agent["status"] = args.get("status", "")
        kind, _, report = agent["status"].partition(" ")
        if kind == "child" and report.startswith(
            "{"
        ):  # a supervisor sends heartbeats too
            child = json.loads(report)
            self.children[child["pid"], child["started"]] = {**child, "agent": agent}
        return {"ok": True}

    def claim_cluster(self, args: Json) -> Json:
        agent, ready = self._get_agent(args), self._list_ready_items()[:1]
        if agent["review_only"]:
            raise ToolError("forbidden", "this seat may only review")
        for item in ready:
            self._claim_item(item, agent)
        return {"claimed": bool(ready), "items": ready}

    def update_item(self, args: Json) -> Json:
        item = self._get_item(args)
        if args.get("status") == "done":
            raise ToolError("forbidden", "only sign_off finishes an item")
        caller = self.agents.get(args.get("agent_id", ""), {})
        if args.get("branch") and caller.get("active_role") == "worker":
            raise ToolError("forbidden", "a worker may not set the branch")
        item.update(
            {
                k: args[k]
                for k in ("status", "branch", "touchpoints", "blocker")
                if k in args
            }
        )
        item["evidence"] += args.get("evidence", [])
        if item["status"] != "in_progress":
            item["claimed_by"] = None
        return item

    def release_item(self, args: Json) -> Json:
        item, agent = self._get_item(args), self._get_agent(args)
        if item["review_claimed_by"] == agent["id"]:
            item["review_claimed_by"] = None
        elif item["claimed_by"] == agent["id"]:
            item.update(status="next", claimed_by=None)
        else:
            raise ToolError("conflict", "not the lease holder")
        return item

    def claim_review(self, args: Json) -> Json:
        agent_id = self._get_agent(args)["id"]
        for item in self.items.values():
            is_own_build = item["built_by"] == agent_id
            if (
                item["status"] == "review"
                and not is_own_build
                and not item["review_claimed_by"]
            ):
                item["review_claimed_by"] = agent_id
                return {"claimed": True, "item": item}
        return {"claimed": False, "item": None}

    def sign_off(self, args: Json) -> Json:
        item = self._get_item(args)
        if item["review_claimed_by"] != self._get_agent(args)["id"]:
            raise ToolError("forbidden", "not the review holder")
        item.update(status="done", review_claimed_by=None)
        self.last_done = time.time()
        return item


class Server(ThreadingHTTPServer):
    """Serves `state` from a thread. Until `down_until`, it closes each connection unanswered."""

    request_queue_size = 256

    def __init__(self, state: ServerState) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.state, self.lock, self.down_until = state, threading.Lock(), 0.0
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Killed clients reset their connections; that is part of the workload."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_POST(self) -> None:
        body = json.loads(
            self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}"
        )
        if time.time() < self.server.down_until:
            self.close_connection = True
            return
        with self.server.lock:
            status, reply = self.handle_message(body)
            data = b"" if reply is None else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def handle_message(self, body: Json) -> tuple[int, Json | None]:
        state, method = self.server.state, body.get("method")
        if self.headers.get("X-API-Key") != KEY:
            return 401, {"detail": "invalid API key"}
        if self.path in ("/api/fleet/attempts", "/api/fleet/observations"):
            state.calls[self.path] += 1
            return 200, {"ok": True, "extended": True}
        if self.path != "/api/mcp":
            return 404, {"detail": "not found"}
        if "id" not in body:
            return 202, None
        envelope = {"jsonrpc": "2.0", "id": body["id"]}
        result: Json
        if method == "initialize":
            info = {"name": "standin", "version": "0"}
            result = {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": info,
            }
        elif method == "tools/list":
            result = {"tools": [build_tool_manifest(name) for name in TOOLS]}
        elif method == "tools/call":
            try:
                value = state.call_tool(
                    body["params"]["name"], body["params"].get("arguments", {})
                )
            except ToolError as error:
                value = {"error": {"code": error.args[0], "message": error.args[1]}}
            content = [{"type": "text", "text": json.dumps(value)}]
            result = {
                "content": content,
                "structuredContent": value,
                "isError": "error" in value,
            }
        else:
            return 200, {
                **envelope,
                "error": {"code": -32601, "message": "method not found"},
            }
        return 200, {**envelope, "result": result}


def build_tool_manifest(name: str) -> Json:
    properties: Json = {arg: {} for arg in TOOLS[name].split()}
    return {"name": name, "inputSchema": {"type": "object", "properties": properties}}
