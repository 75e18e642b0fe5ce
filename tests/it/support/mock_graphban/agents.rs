//! Seats, agents, their roles and their presence.

use serde_json::{Value, json};

use super::{PROJECT, state::*};

const SEAT_TTL_SECONDS: f64 = 1800.0;
const ROLE_GATED_TOOLS: &str =
    "bounce claim_cluster claim_next claim_review delegate mint_enrolment release_item retire_wave sign_off";
const DEPLOYMENT_WORDS: [&str; 5] = ["deploy", "production", "rotate", "kubectl", "terraform apply"];

impl ProjectState {
    pub fn find_agent(&self, id: &str) -> &Value {
        self.agents.iter().find(|agent| agent["id"] == id).unwrap_or(&Value::Null)
    }

    pub fn find_agent_seat(&self, agent: &str) -> &Value {
        self.seats.iter().find(|seat| seat["consumed_by"] == agent).unwrap_or(&Value::Null)
    }

    fn update_agent(&mut self, id: &str, fields: Value) {
        self.agents.iter_mut().filter(|agent| agent["id"] == id).for_each(|agent| agent.set_fields(&fields));
    }

    fn check_registered(&self, id: &str) -> Reply<()> {
        if self.find_agent(id).is_null() {
            create_error("validation", format!("no registered agent '{id}'"))
        } else {
            Ok(())
        }
    }

    fn is_present(&self, agent: &Value) -> bool {
        self.is_within(&agent["last_seen_at"], self.presence_seconds as f64)
    }

    pub fn get_agent_state<'a>(&self, agent: &'a Value) -> &'a str {
        if agent["quarantined"] == true {
            return "quarantined";
        }
        if self.is_present(agent) { agent.get_text("state") } else { "offline" }
    }

    fn is_tool_allowed(&self, role: &str, tool: &str) -> bool {
        let reviews = role == "reviewer" || (self.is_new && role == "worker");
        role == "all-in-one"
            || match tool {
                "mint_enrolment" | "retire_wave" => role == "planner",
                "delegate" => role == "planner" || !self.is_new,
                "claim_next" | "claim_cluster" => role == "worker",
                "claim_review" | "sign_off" | "bounce" => reviews,
                "release_item" => role == "worker" || reviews,
                _ => true,
            }
    }

    /// Rejects a call that the caller's role does not permit. The third consecutive rejection quarantines the agent.
    pub fn check_role(&mut self, tool: &str, args: &Value) -> Reply<()> {
        let agent_id = args.get_text("agent_id");
        let has_fleet = self.agents.iter().any(|agent| agent["active_role"] != "all-in-one" && self.is_present(agent));
        let seat = self.find_agent_seat(agent_id);
        let role = match self.find_agent(agent_id)["active_role"].as_str() {
            _ if seat["state"] == "revoked" => "revoked",
            Some(role) => role,
            None if has_fleet => "unidentified",
            None => "all-in-one",
        };
        let is_restricted = args["status"] == "done" || (self.is_new && args.has_text("branch"));
        let is_restricted_update = tool == "update_item" && is_restricted && ["worker", "unidentified"].contains(&role);
        let is_review_only_claim = seat["review_only"] == true && ["claim_next", "claim_cluster"].contains(&tool);
        let is_spent = seat["bound_only"] == true
            && tool.starts_with("claim_")
            && self
                .find_item_index(seat.get_text("item"))
                .is_ok_and(|index| self.items[index]["status"] != "in_progress");
        if self.is_tool_allowed(role, tool) && !is_restricted_update && !is_review_only_claim && !is_spent {
            self.update_agent(agent_id, json!({"refusals": 0}));
            return Ok(());
        }
        let error =
            create_error("unauthorized", format!("this {tool} is not open to '{agent_id}', whose role is {role}"));
        let refusals = self.find_agent(agent_id)["refusals"].as_u64().unwrap_or(0) + 1;
        self.update_agent(agent_id, json!({"refusals": refusals}));
        if refusals >= 3 {
            self.update_agent(agent_id, json!({"quarantined": true}));
            self.release_agent_leases(agent_id);
        }
        error
    }

    pub fn mint_seat(&mut self, fields: &Value) -> Value {
        let (number, role) = (self.seats.len() + 1, fields.get_text("role"));
        let (id, code) = (format!("seat-{number}"), format!("{}-S{number:05}", role.replace('-', "").to_uppercase()));
        let seat = json!({"id": id, "code": code, "state": "unused", "wave": null, "consumed_by": null, "minted_at": self.read_clock()});
        let mut seat = seat.with_fields(fields.clone());
        if self.is_new && role == "reviewer" {
            seat.set_fields(&json!({"role": "worker", "review_only": true}));
        }
        let expires_at = format_timestamp(Some(self.read_clock() + SEAT_TTL_SECONDS));
        let reply = json!({"enrolment_code": code, "role": seat["role"], "seat_id": id, "expires_at": expires_at});
        self.seats.push(seat);
        reply
    }

    fn is_seat_available(&self, seat: &Value) -> bool {
        seat["state"] == "unused" && self.is_within(&seat["minted_at"], SEAT_TTL_SECONDS)
    }

    pub fn delegate_item(&mut self, index: usize, agent_id: &str, args: &Value) -> Reply {
        let (item, id) = (&self.items[index], args.get_text("id"));
        let prose = item.get_text("title").lines().chain(item.get_text("description").lines());
        let deployment_lines =
            prose.filter(|line| DEPLOYMENT_WORDS.iter().any(|word| line.to_lowercase().contains(word)));
        let quoted: Vec<_> = deployment_lines.map(|line| format!("\"{}\"", line.trim())).collect();
        let competing_seat = self.seats.iter().find(|seat| {
            seat["item"] == id
                && self.is_seat_available(seat)
                && seat.has_text("minted_by")
                && seat["minted_by"] != agent_id
        });
        let holders = self.list_holders(&item.get_strings("touchpoints"), agent_id);
        let reason = if item["reach"] == "deploy" {
            "has reach=deploy, so no seat may take it".into()
        } else if !quoted.is_empty() && args["acknowledge_reach"] != true {
            format!("reads like deployment work: {}; pass acknowledge_reach=true to delegate it", quoted.join(", "))
        } else if let Some(seat) = competing_seat {
            format!("has an open delegation by {}", seat.get_text("minted_by"))
        } else if let Some(author) = self.find_pinned_agent(item) {
            format!("was bounced, and is pinned to {author}")
        } else if args["seat"] == true && !holders.is_empty() {
            format!("touches areas held by {}", holders.join(", "))
        } else {
            let reply = json!({"id": id, "bound_only": args["bound_only"] == true});
            let seat = args
                .select_fields("wave scope bound_only")
                .with_fields(json!({"role": "worker", "item": id, "minted_by": agent_id}));
            return Ok(if args["seat"] == true {
                reply.with_fields(self.mint_seat(&seat).select_fields("enrolment_code"))
            } else {
                reply
            });
        };
        create_error("conflict", format!("{id} {reason}"))
    }

    fn render_intervals(&self) -> Value {
        json!({"heartbeat_interval_seconds": self.heartbeat_seconds, "presence_ttl_seconds": self.presence_seconds})
    }

    pub fn register_agent(&mut self, args: &Value) -> Reply {
        let (id, mut seat) = (format!("DEMO-A{}", self.agents.len() + 1), Value::Null);
        if args.has_text("enrolment_code") {
            let code = args.get_text("enrolment_code").trim().to_uppercase();
            let Some(index) = self.seats.iter().position(|seat| seat["code"] == code && self.is_seat_available(seat))
            else {
                return create_error("unauthorized", "that seat is unknown, consumed, revoked or expired");
            };
            self.seats[index].set_fields(&json!({"state": "consumed", "consumed_by": id}));
            seat = self.seats[index].clone();
        }
        let role = seat["role"].as_str().or(args["role_hint"].as_str()).unwrap_or("all-in-one");
        let agent = json!({
            "id": id, "active_role": role, "state": "idle", "label": "", "worktree": "", "branch": "", "capabilities": {},
            "enrolled": !seat.is_null(), "enrolment_id": seat["id"], "dismissed": false,
            "registered_at": format_timestamp(Some(self.read_clock())), "last_seen_at": self.read_clock(),
        });
        self.agents.push(agent.with_fields(args.select_fields("label worktree branch capabilities parent_agent_id")));
        let off_limits: Vec<_> = ROLE_GATED_TOOLS.split(' ').filter(|tool| !self.is_tool_allowed(role, tool)).collect();
        let roles = &["planner", "worker", "reviewer"][..if self.is_new { 2 } else { 3 }];
        let mut reply = self.render_intervals().with_fields(json!({
            "agent_id": id, "active_role": role, "eligible_roles": roles, "enrolled": !seat.is_null(),
            "tools_off_limits": off_limits,
        }));
        if self.is_new {
            let assigned = self.claim_bound_item(&id, &seat);
            self.update_agent(&id, json!({"assigned": assigned}));
            reply.set_fields(&json!({"project_id": PROJECT, "assigned": assigned}));
        }
        Ok(reply)
    }

    pub fn list_agents(&self) -> Vec<Value> {
        let rows = self.agents.iter().map(|agent| {
            let (id, state) = (agent.get_text("id"), self.get_agent_state(agent));
            let mut holdings = Vec::new();
            for item in &self.items {
                let holding = item.select_fields("id title status");
                let phase = if state == "offline" { "stale" } else { "active" };
                if self.is_new && (item["claimed_by"] == id || self.find_reviewer(item) == Some(id)) {
                    let hold = if item["claimed_by"] == id { "build" } else { "review" };
                    holdings.push(holding.with_fields(json!({"hold": hold, "phase": phase})));
                } else if item["claimed_by"] == id {
                    holdings.push(holding);
                }
            }
            let last_seen_at = format_timestamp(agent["last_seen_at"].as_f64());
            let mut row = agent
                .select_fields("id label active_role capabilities enrolled enrolment_id dismissed worktree branch");
            if self.is_new {
                row.set_fields(&agent.select_fields("assigned registered_at status files"));
                row["retired"] = json!(self.find_agent_seat(id)["state"] == "revoked");
            }
            row.with_fields(json!({"state": state, "last_seen_at": last_seen_at, "holdings": holdings}))
        });
        rows.collect()
    }

    pub fn get_fleet_status(&mut self, args: &Value) -> Reply {
        for agent in self.list_agents() {
            if self.is_new && agent["state"] == "offline" {
                self.release_agent_leases(agent.get_text("id"));
            }
        }
        let mut reply = self
            .render_intervals()
            .with_fields(json!({"agents": self.list_agents()}))
            .with_fields(self.preferences.clone());
        if args.has_text("agent_id") {
            self.check_registered(args.get_text("agent_id"))?;
            let minted = self.seats.iter().rev().filter(|seat| seat["minted_by"] == args["agent_id"]).map(|seat| {
                let row = seat.select_fields("id role wave state consumed_by minted_by");
                if seat["state"] == "unused" && !self.is_seat_available(seat) {
                    row.with_fields(json!({"state": "expired"}))
                } else {
                    row
                }
            });
            reply["seats"] = minted.collect();
        }
        Ok(reply)
    }

    /// Assigns a role to each online agent, regardless of the amount of ready work.
    pub fn propose_allocation(&self) -> Value {
        let online: Vec<_> = self
            .agents
            .iter()
            .filter(|agent| !["offline", "quarantined"].contains(&self.get_agent_state(agent)))
            .collect();
        let mut free = self.list_clusters(&Value::Null);
        free.retain(|cluster| {
            !self.list_live_reservations().any(|hold| cluster.get_list("areas").contains(&hold["area"]))
        });
        let workers = if online.len() < 2 { online.len() } else { free.len().min(online.len() - 1) };
        let mapping = online.iter().enumerate().map(|(index, agent)| {
            let cluster = free[..workers.min(free.len())].get(index).map_or(&[][..], |cluster| cluster.get_list("items"));
            json!({"agent": agent["id"], "role": if index < workers { "worker" } else { "reviewer" }, "cluster": cluster})
        });
        json!({"workers": workers, "reviewers": online.len() - workers, "mapping": mapping.collect::<Value>(), "rationale": ""})
    }

    pub fn record_heartbeat(&mut self, agent_id: &str, args: &Value) -> Reply {
        let item = args.has_text("id").then(|| self.find_item_index(args.get_text("id"))).transpose()?;
        let state = if item.is_some() { "working" } else { "idle" };
        self.update_agent(
            agent_id,
            args.select_fields("status files").with_fields(json!({"state": state, "last_seen_at": self.read_clock()})),
        );
        match item {
            Some(index) => self.renew_lease(index, agent_id),
            None => self.check_registered(agent_id).map(|()| {
                self.render_intervals().with_fields(
                    json!({"agent_id": agent_id, "state": self.get_agent_state(self.find_agent(agent_id))}),
                )
            }),
        }
    }

    pub fn retire_wave(&mut self, agent_id: &str, args: &Value) -> Reply {
        self.check_registered(agent_id)?;
        let (mut revoked, mut agents) = (0, Vec::new());
        for seat in &mut self.seats {
            if seat["minted_by"] == agent_id
                && seat["state"] != "revoked"
                && (!args.has_text("wave") || seat["wave"] == args["wave"])
            {
                seat["state"] = json!("revoked");
                revoked += 1;
                agents.extend(seat["consumed_by"].as_str().map(str::to_owned));
            }
        }
        let reservations = self.reservations.len();
        let leases: usize = agents.iter().map(|agent| self.release_agent_leases(agent)).sum();
        let running: Vec<_> =
            agents.iter().filter(|agent| self.get_agent_state(self.find_agent(agent)) != "offline").collect();
        Ok(json!({
            "seats_revoked": revoked, "agents": agents.len(), "leases_released": leases,
            "reservations_released": reservations - self.reservations.len(), "agents_still_running": running,
        }))
    }

    /// Handles a POST to any REST route. Most have no effect on the state.
    pub fn record_receipt(&mut self, body: &Value) -> Value {
        let seat = self.seats.iter_mut().find(|seat| seat["id"] == body["enrolment_id"]);
        seat.into_iter().for_each(|seat| seat.set_fields(&body.select_fields("branch_published")));
        let Ok(index) = self.find_item_index(body.get_text("item_id")) else { return json!({"ok": true}) };
        match body.get_text("kind") {
            "lease" => {
                let heartbeat = self.record_heartbeat(body.get_text("agent_id"), &json!({"id": body["item_id"]}));
                return json!({"ok": true, "extended": heartbeat.is_ok()});
            }
            "cut_from" => self.items[index].set_fields(&body.select_fields("branch base")),
            "pr_opened" => self.items[index]["pr"] = body["url"].clone(),
            _ => {}
        }
        json!({"ok": true})
    }
}
