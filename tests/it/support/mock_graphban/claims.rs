//! Claims on items: clusters, leases, reservations and review.

use serde_json::{Value, json};

use super::{items::*, state::*};

impl ProjectState {
    pub fn find_pinned_agent<'a>(&self, item: &'a Value) -> Option<&'a str> {
        item["built_by"].as_str().filter(|_| self.is_within(&item["bounced_at"], LEASE_SECONDS))
    }

    pub fn find_reviewer<'a>(&self, item: &'a Value) -> Option<&'a str> {
        item["review_claimed_by"].as_str().filter(|_| self.is_within(&item["review_claimed_at"], LEASE_SECONDS))
    }

    /// The caller's `lease_seconds` determines whether an existing lease has expired.
    fn is_claimable(&self, item: &Value, args: &Value) -> bool {
        let lease = args["lease_seconds"].as_f64().unwrap_or(LEASE_SECONDS);
        let is_stale = item["claimed_at"].is_number() && !self.is_within(&item["claimed_at"], lease);
        let is_free = if is_stale {
            is_waiting(item) || item["status"] == "in_progress"
        } else {
            is_waiting(item) && !item.has_text("claimed_by")
        };
        is_free && !item.has_text("blocker")
    }

    fn is_in_scope(&self, item: &Value, agent_id: &str) -> bool {
        let seat = self.find_agent_seat(agent_id);
        !seat.has_text("scope") || seat["scope"] == item["prd_id"]
    }

    fn claim_item(&mut self, index: usize, agent_id: &str, args: &Value) -> bool {
        let item = &self.items[index];
        let is_allowed = self.is_claimable(item, args)
            && self.find_pinned_agent(item).is_none_or(|author| author == agent_id)
            && self.is_in_scope(item, agent_id)
            && !(self.is_new && item["reach"] == "deploy");
        if is_allowed {
            let lease = json!({"status": "in_progress", "claimed_at": self.read_clock(), "bounced_at": null});
            self.items[index].set_fields(
                &lease.with_fields(json!({"claimed_by": agent_id, "assignee": agent_id, "built_by": agent_id})),
            );
            self.items[index]["is_untouched"] = json!(true);
            if self.is_new && self.find_agent(agent_id).has_text("branch") {
                self.items[index]["branch"] = self.find_agent(agent_id)["branch"].clone();
            }
        }
        is_allowed
    }

    pub fn claim_next(&mut self, agent_id: &str, args: &Value) -> Value {
        let is_ready = |item: &Value| {
            self.is_claimable(item, args) && (!is_waiting(item) || self.list_open_prerequisites(item).is_empty())
        };
        let mut ready: Vec<_> = (0..self.items.len()).filter(|index| is_ready(&self.items[*index])).collect();
        ready.sort_by_key(|index| -self.compute_score(&self.items[*index]));
        for &index in &ready {
            if !args.get_list("skip").contains(&self.items[index]["id"]) && self.claim_item(index, agent_id, args) {
                return json!({"claimed": true, "item": self.render_item(&self.items[index])});
            }
        }
        let pinned = ready
            .iter()
            .map(|index| &self.items[*index])
            .filter(|item| self.find_pinned_agent(item).is_some_and(|author| author != agent_id));
        let reserved: Vec<_> =
            pinned.map(|item| self.render_item(item).select_fields("id reserved_for reserved_until")).collect();
        let unclaimed_reply = json!({"claimed": false, "item": null});
        if reserved.is_empty() { unclaimed_reply } else { unclaimed_reply.with_fields(json!({"reserved": reserved})) }
    }

    /// The claim that registering on a bound seat makes.
    pub fn claim_bound_item(&mut self, agent_id: &str, seat: &Value) -> Value {
        let Ok(index) = self.find_item_index(seat.get_text("item")) else {
            return json!({"item": null, "state": "none"});
        };
        if !self.list_open_prerequisites(&self.items[index]).is_empty()
            || !self.claim_item(index, agent_id, &Value::Null)
        {
            let holder = &self.items[index]["claimed_by"];
            let reason = if holder.is_null() { "not claimable" } else { "held" };
            return json!({"item": seat["item"], "state": "taken", "reason": reason, "held_by": holder});
        }
        self.reserve_areas(
            agent_id,
            seat.get_text("item"),
            &self.items[index].get_strings("touchpoints"),
            LEASE_SECONDS,
        );
        json!({"item": seat["item"], "state": "claimed", "reason": null, "held_by": null})
    }

    fn reserve_areas(&mut self, agent_id: &str, item: &str, areas: &[String], lease_seconds: f64) {
        let expires_at = self.read_clock() + lease_seconds;
        self.reservations.extend(
            areas
                .iter()
                .map(|area| json!({"agent_id": agent_id, "item": item, "area": area, "expires_at": expires_at})),
        );
    }

    pub fn list_live_reservations(&self) -> impl Iterator<Item = &Value> {
        self.reservations.iter().filter(|hold| hold["expires_at"].as_f64() > Some(self.read_clock()))
    }

    /// The reservation table of a project whose areas are all exclusive. `New` ignores the holds of offline agents, and
    /// adds those of items in review.
    fn list_holds(&self) -> Vec<Value> {
        let reserved = self.list_live_reservations().map(|hold| {
            let state = self.get_agent_state(self.find_agent(hold.get_text("agent_id")));
            let free_in = (hold["expires_at"].as_f64().unwrap() - self.read_clock()) as u64;
            let row = json!({"state": state, "blocking": !self.is_new || state != "offline", "free_in": free_in});
            row.with_fields(hold.select_fields("agent_id item area"))
        });
        let in_review = self.items.iter().filter(|item| self.is_new && item["status"] == "review").flat_map(|item| {
            let row = json!({"agent_id": item["id"], "item": item["id"], "state": "review", "blocking": true});
            item.get_list("touchpoints").iter().map(move |area| row.clone().with_fields(json!({"area": area})))
        });
        reserved.chain(in_review).collect()
    }

    fn list_blocking_holds(&self, areas: &[String]) -> Vec<Value> {
        let is_inside = |inner: &str, outer: &str| inner.starts_with(&format!("{}/", outer.trim_end_matches('/')));
        let overlaps = |held: &str| {
            !find_overlapping_paths(areas, &[held.into()]).is_empty()
                || areas.iter().any(|area| is_inside(area, held) || is_inside(held, area))
        };
        self.list_holds()
            .into_iter()
            .filter(|hold| hold["blocking"] == true && overlaps(hold.get_text("area")))
            .collect()
    }

    pub fn list_holders(&self, areas: &[String], except: &str) -> Vec<String> {
        sort_unique(
            self.list_blocking_holds(areas)
                .iter()
                .map(|hold| hold.get_string("agent_id"))
                .filter(|holder| holder != except),
        )
    }

    /// An item without touchpoints inherits those of its related items.
    fn list_areas(&self, index: usize) -> Vec<String> {
        let own_entries = self.items[index].get_strings("touchpoints");
        if !own_entries.is_empty() {
            return own_entries;
        }
        self.list_related_work(index)
            .get_list("results")
            .iter()
            .flat_map(|other| other.get_strings("touchpoints"))
            .collect()
    }

    /// Largest first. Dependencies play no part.
    pub fn list_clusters(&self, args: &Value) -> Vec<Value> {
        let mut groups: Vec<Vec<usize>> = Vec::new();
        for (index, item) in self.items.iter().enumerate() {
            let is_selected =
                if args.has_text("status") { item["status"] == args["status"] } else { self.is_claimable(item, args) };
            if is_selected && (!args.has_text("prd_id") || item["prd_id"] == args["prd_id"]) {
                let areas = self.list_areas(index);
                let overlaps = |group: &mut Vec<usize>| {
                    group.iter().any(|other| !find_overlapping_paths(&areas, &self.list_areas(*other)).is_empty())
                };
                let mut joined: Vec<_> = groups.extract_if(.., overlaps).flatten().chain([index]).collect();
                joined.sort();
                groups.push(joined);
            }
        }
        groups.sort_by_key(|group| (std::cmp::Reverse(group.len()), self.items[group[0]].get_string("id")));
        let render_cluster = |group: Vec<usize>| {
            let items: Vec<_> = group.iter().map(|index| &self.items[*index]["id"]).collect();
            let areas = sort_unique(group.iter().flat_map(|index| self.list_areas(*index)));
            let predicted = group.iter().any(|index| self.items[*index].get_list("touchpoints").is_empty());
            json!({"items": items, "areas": areas, "collides": group.len() > 1, "predicted": predicted})
        };
        groups.into_iter().map(render_cluster).collect()
    }

    pub fn list_collision_clusters(&self, args: &Value) -> Value {
        let mut clusters = self.list_clusters(args);
        for cluster in clusters.iter_mut().filter(|_| self.is_new) {
            let holds = self.list_blocking_holds(&cluster.get_strings("areas"));
            let reasons = holds.iter().map(|hold| json!({"by": hold["agent_id"], "holds": [hold["area"]]}));
            cluster.set_fields(&json!({
                "held_by": self.list_holders(&cluster.get_strings("areas"), ""), "held_because": reasons.collect::<Value>(),
                "free_in": holds.iter().filter_map(|hold| hold["free_in"].as_u64()).max(), "because": [],
            }));
        }
        let reply = json!({"total": clusters.len(), "clusters": clusters});
        if args["holds"] == true { reply.with_fields(json!({"holds": self.list_holds()})) } else { reply }
    }

    pub fn claim_cluster(&mut self, agent_id: &str, args: &Value) -> Reply {
        let bound_item =
            self.find_item_index(self.find_agent_seat(agent_id).get_text("item")).map(|index| &self.items[index]);
        if bound_item.is_ok_and(|item| !["review", "done"].contains(&item.get_text("status"))) {
            return Ok(
                json!({"claimed": false, "items": [], "areas": [], "held_by": [], "reason": "this seat is bound"}),
            );
        }
        for cluster in self.list_clusters(args) {
            let (areas, mut items) = (cluster.get_strings("areas"), Vec::new());
            let max_items = if self.list_holders(&areas, agent_id).is_empty() {
                args["max_items"].as_u64().unwrap_or(3)
            } else {
                0
            };
            for id in cluster.get_strings("items").iter().take(max_items as usize) {
                let index = self.find_item_index(id).unwrap();
                items.extend(
                    self.claim_item(index, agent_id, args).then(|| self.items[index].select_fields("id title")),
                );
            }
            if let Some(first) = items.first() {
                // The real server fails at the reservation, and keeps the claim.
                if self.find_agent(agent_id).is_null() && !areas.is_empty() {
                    return create_error("internal", "claim_cluster crashed");
                }
                self.reserve_areas(
                    agent_id,
                    first.get_text("id"),
                    &areas,
                    args["lease_seconds"].as_f64().unwrap_or(LEASE_SECONDS),
                );
                return Ok(cluster
                    .select_fields("areas predicted")
                    .with_fields(json!({"claimed": true, "items": items, "reason": ""})));
            }
        }
        let held_by = sort_unique(
            self.list_live_reservations().map(|hold| hold.get_string("agent_id")).filter(|holder| holder != agent_id),
        );
        Ok(
            json!({"claimed": false, "items": [], "areas": [], "predicted": false, "held_by": held_by, "reason": "nothing is free"}),
        )
    }

    fn check_lease_holder(&self, index: usize, agent_id: &str) -> Reply<()> {
        let item = &self.items[index];
        if item["claimed_by"] == agent_id {
            Ok(())
        } else {
            create_error("conflict", format!("not the lease holder for '{}'", item.get_text("id")))
        }
    }

    pub fn renew_lease(&mut self, index: usize, agent_id: &str) -> Reply {
        self.check_lease_holder(index, agent_id)?;
        let renewed = json!({"claimed_at": self.read_clock(), "is_untouched": false});
        self.items[index].set_fields(&renewed);
        let (item_id, expires_at) = (self.items[index].get_string("id"), self.read_clock() + LEASE_SECONDS);
        if self.is_new {
            let own_entries =
                self.reservations.iter_mut().filter(|hold| hold["item"] == item_id && hold["agent_id"] == agent_id);
            own_entries.for_each(|hold| hold["expires_at"] = json!(expires_at));
        }
        Ok(self.render_item(&self.items[index]))
    }

    /// Ends the lease and the reservations. Only work in progress changes its status.
    fn release_lease(&mut self, index: usize, to_status: &str) {
        let item = &mut self.items[index];
        self.reservations.retain(|hold| hold["item"] != item["id"]);
        item.set_fields(&json!({"claimed_by": null, "claimed_at": null, "assignee": ""}));
        if item["status"] == "in_progress" {
            item["status"] = json!(to_status);
        }
    }

    pub fn release_agent_leases(&mut self, agent: &str) -> usize {
        let held: Vec<_> =
            (0..self.items.len()).filter(|index| self.check_lease_holder(*index, agent).is_ok()).collect();
        held.iter().for_each(|index| self.release_lease(*index, "next"));
        self.reservations.retain(|hold| hold["agent_id"] != agent);
        held.len()
    }

    pub fn release_item(&mut self, index: usize, agent_id: &str, args: &Value) -> Reply {
        if self.items[index]["review_claimed_by"] == agent_id {
            self.items[index]["review_claimed_by"] = Value::Null;
        } else {
            self.check_lease_holder(index, agent_id)?;
            self.release_lease(index, args["to_status"].as_str().unwrap_or("next"));
            if self.items[index]["is_untouched"] == true {
                self.items[index]["built_by"] = Value::Null;
            }
        }
        Ok(self.render_item(&self.items[index]))
    }

    /// Two seats are independent unless they share a parent agent. Agents without seats must differ in a capability.
    fn may_review(&self, item: &Value, agent_id: &str) -> bool {
        let (reviewer, author) = (self.find_agent(agent_id), self.find_agent(item.get_text("built_by")));
        let list_lineage = |agent: &Value| [agent.get_string("id"), agent.get_string("parent_agent_id")];
        let are_related = list_lineage(reviewer).iter().any(|id| !id.is_empty() && list_lineage(author).contains(id));
        let are_seated = reviewer.has_text("enrolment_id") && author.has_text("enrolment_id");
        let (reviewer_capabilities, author_capabilities) = (&reviewer["capabilities"], &author["capabilities"]);
        let capabilities_differ = ["instance", "worktree", "host", "vendor"].iter().any(|key| {
            reviewer_capabilities.has_text(key)
                && author_capabilities.has_text(key)
                && reviewer_capabilities[key] != author_capabilities[key]
        });
        item["built_by"] != agent_id && (author.is_null() || (!are_related && (are_seated || capabilities_differ)))
    }

    pub fn claim_review(&mut self, agent_id: &str, args: &Value) -> Value {
        let offered = self.items.iter().enumerate().filter(|(_, item)| {
            let seat = self.find_agent_seat(item.get_text("built_by"));
            item["status"] == "review"
                && !args.get_list("skip").contains(&item["id"])
                && self.find_reviewer(item).is_none_or(|reviewer| reviewer == agent_id)
                && (self.may_review(item, agent_id)
                    || (self.find_agent(agent_id).is_null() && item["built_by"] != agent_id))
                && self.is_in_scope(item, agent_id)
                && (!self.is_new || seat.is_null() || seat["branch_published"] == true)
        });
        let get_vendor = |agent: &str| self.find_agent(agent)["capabilities"].get_text("vendor");
        let best = offered.min_by_key(|(_, item)| {
            !get_vendor(agent_id).is_empty() && get_vendor(item.get_text("built_by")) == get_vendor(agent_id)
        });
        let Some((index, _)) = best else {
            return json!({"claimed": false, "item": null, "branch": "", "worker_agent": null, "reason": "nothing to review"});
        };
        let claim = json!({"review_claimed_by": agent_id, "review_claimed_at": self.read_clock()});
        self.items[index].set_fields(&claim);
        let item = &self.items[index];
        let branch = if self.is_new { item.get_text("branch") } else { "" };
        json!({"claimed": true, "item": self.render_item(item), "branch": branch, "worker_agent": item["claimed_by"], "reason": ""})
    }

    fn require_in_review(&self, index: usize) -> Reply<&Value> {
        let item = &self.items[index];
        let message = format!("{} is {}, not in review", item.get_text("id"), item.get_text("status"));
        if item["status"] == "review" { Ok(item) } else { create_error("conflict", message) }
    }

    pub fn sign_off(&mut self, index: usize, agent_id: &str, args: &Value) -> Reply {
        let item = self.require_in_review(index)?;
        let mut evidence = [item.get_list("evidence"), &self.normalize_evidence(args)?].concat();
        let has_sabotage =
            evidence.iter().any(|entry| entry["kind"] == "sabotage" && entry["tests_failed"].as_u64() > Some(0));
        if let Some(other) = self.find_reviewer(item).filter(|reviewer| *reviewer != agent_id) {
            return create_error("conflict", format!("{other} is reviewing it"));
        } else if !self.may_review(item, agent_id) {
            return create_error("unauthorized", format!("that would be self-review by {agent_id}"));
        } else if item["effort"].as_u64() >= Some(3) && !has_sabotage {
            return create_error("conflict", "effort 3 or more needs sabotage evidence, with tests_failed above 0");
        } else if args.has_text("commit") && args["commit"] == item["base"] {
            return create_error("conflict", "that commit is the base that the work was cut from");
        }
        let attestation =
            json!({"kind": "attestation", "adapter": "fleet.sign_off", "commit": args["commit"], "predicates": []});
        evidence.extend(args.has_text("commit").then_some(attestation));
        let verdict =
            json!({"status": "done", "reviewed_by": agent_id, "evidence": evidence, "assignee": item["assignee"]});
        Ok(self.end_review(index, verdict))
    }

    pub fn bounce_item(&mut self, index: usize, args: &Value) -> Reply {
        let (author, reason) = (self.require_in_review(index)?.get_string("built_by"), args.get_text("reason").trim());
        if reason.is_empty() {
            return create_error("validation", "bounce needs reason");
        }
        // The next attempt must be published again.
        self.seats
            .iter_mut()
            .filter(|seat| seat["consumed_by"] == author)
            .for_each(|seat| seat["branch_published"] = json!(false));
        let verdict = json!({"status": "next", "reviewed_by": null, "blocker": "", "bounce_reason": reason, "bounced_at": self.read_clock()});
        Ok(self.end_review(index, verdict))
    }

    fn end_review(&mut self, index: usize, verdict: Value) -> Value {
        self.release_lease(index, "next");
        self.items[index].set_fields(&verdict.with_fields(json!({"review_claimed_by": null})));
        self.render_item(&self.items[index])
    }
}
