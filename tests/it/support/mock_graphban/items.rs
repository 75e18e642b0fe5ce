//! Items, their links and their evidence, independent of the caller.

use serde_json::{Value, json};

use super::{PROJECT, state::*};

const WRITABLE_FIELDS: &str =
    "title description status tags touchpoints effort blocker branch fidelity prd_id prd_section";

/// Returns the `paths` that overlap one of `other_paths`. Two files in one directory overlap.
pub fn find_overlapping_paths(paths: &[String], other_paths: &[String]) -> Vec<String> {
    fn matches_glob(pattern: &str, path: &str) -> bool {
        let Some((head, tail)) = pattern.split_once('*') else { return pattern == path };
        path.strip_prefix(head).is_some_and(|rest| {
            (0..=rest.len()).filter_map(|index| rest.get(index..)).any(|end| matches_glob(tail, end))
        })
    }
    let get_directory = |path: &str| path.rsplit_once('/').map(|(directory, _)| directory.to_owned());
    let overlaps = |a: &str, b: &str| {
        matches_glob(a, b)
            || matches_glob(b, a)
            || get_directory(a).is_some_and(|parent| Some(parent) == get_directory(b))
    };
    sort_unique(paths.iter().filter(|a| other_paths.iter().any(|b| overlaps(a, b))).cloned())
}

pub fn sort_unique(texts: impl IntoIterator<Item = String>) -> Vec<String> {
    texts.into_iter().collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

pub fn is_waiting(item: &Value) -> bool {
    ["backlog", "next"].contains(&item.get_text("status"))
}

impl ProjectState {
    pub fn add_item(&mut self, fields: &Value) -> Value {
        let number = self.items.len() + 1;
        let defaults = json!({
            "id": format!("DEMO-{number}"), "project_id": PROJECT, "title": format!("Item {number}"), "description": "",
            "status": "next", "effort": 1, "tags": [], "touchpoints": [], "evidence": [], "fidelity": "low",
            "prd_id": null, "prd_section": "", "blocker": "", "branch": "", "pr": null, "reach": "repo", "assignee": "",
            "claimed_by": null, "built_by": null, "reviewed_by": null, "review_claimed_by": null,
        });
        self.items.push(defaults.with_fields(fields.clone()));
        self.link_by_code(number - 1);
        self.render_item(&self.items[number - 1])
    }

    /// The server links items that share code, unless they are linked already.
    fn link_by_code(&mut self, index: usize) {
        let item = &self.items[index];
        for other in self.items.iter().filter(|other| other["id"] != item["id"]) {
            let overlaps =
                !find_overlapping_paths(&item.get_strings("touchpoints"), &other.get_strings("touchpoints")).is_empty();
            if overlaps && self.list_link_types(item, other).is_empty() {
                self.links.push([item.get_string("id"), other.get_string("id"), "code".into()]);
            }
        }
    }

    fn list_link_types(&self, one: &Value, other: &Value) -> Vec<String> {
        let ends = [one.get_text("id"), other.get_text("id")];
        let between = self.links.iter().filter(|[a, b, _]| ends == [a, b] || ends == [b, a]);
        sort_unique(between.map(|[_, _, kind]| kind.clone()))
    }

    /// An item as listings and writes give it.
    pub fn render_item(&self, item: &Value) -> Value {
        let mut view =
            item.select_fields("id project_id title status tags touchpoints effort assignee claimed_by prd_id");
        view.set_fields(&item.select_fields("prd_section fidelity evidence built_by reviewed_by bounce_reason"));
        if let Some(author) = self.find_pinned_agent(item) {
            let until = item["bounced_at"].as_f64().map(|index| index + LEASE_SECONDS);
            view.set_fields(&json!({"reserved_for": author, "reserved_until": format_timestamp(until)}));
        }
        if self.is_new {
            view.set_fields(&item.select_fields("blocker branch pr reach review_claimed_by"));
            view["claimed_at"] = format_timestamp(item["claimed_at"].as_f64());
        }
        view
    }

    pub fn render_item_details(&self, index: usize) -> Value {
        let item = &self.items[index];
        let view = self.render_item(item).with_fields(item.select_fields("description blocker pr"));
        if self.is_new {
            let brief = json!({"lane": {"value": "backend"}, "tier": {"value": "cheap"}, "blocked_by": self.list_open_prerequisites(item)});
            return view
                .with_fields(json!({"brief": brief.with_fields(item.get("brief").cloned().unwrap_or(json!({})))}));
        }
        view.select_fields(
            "id title description status tags effort fidelity blocker pr claimed_by built_by reviewed_by",
        )
        .with_fields(view.select_fields("evidence bounce_reason reserved_for reserved_until"))
    }

    pub fn list_open_prerequisites(&self, item: &Value) -> Vec<&String> {
        let prerequisites = self.links.iter().filter(|[a, _, kind]| item["id"] == *a && kind == "dependency");
        prerequisites
            .map(|[_, b, _]| b)
            .filter(|id| self.find_item_index(id).is_ok_and(|index| self.items[index]["status"] != "done"))
            .collect()
    }

    fn count_dependants(&self, item: &Value) -> usize {
        self.links.iter().filter(|[_, b, kind]| item["id"] == *b && kind == "dependency").count()
    }

    /// The item's rank, in tenths.
    pub fn compute_score(&self, item: &Value) -> i64 {
        let for_status =
            [("next", 30), ("in_progress", 20)].iter().find(|row| item["status"] == row.0).map_or(0, |row| row.1);
        for_status + 20 * self.count_dependants(item) as i64 - item["effort"].as_i64().unwrap_or(0)
    }

    fn render_row(&self, item: &Value, args: &Value) -> Value {
        if args["fields"] == "full" { self.render_item(item) } else { item.select_fields("id title status") }
    }

    fn paginate_rows(&self, rows: Vec<Value>, args: &Value) -> Value {
        let limit = (args["limit"].as_u64().unwrap_or(25) as usize).min(self.page_limit);
        let (offset, total) = (args["offset"].as_u64().unwrap_or(0) as usize, rows.len());
        let results: Vec<_> = rows.into_iter().skip(offset).take(limit).collect();
        json!({"results": results, "total": total, "limit": limit, "offset": offset, "has_more": offset + limit < total})
    }

    pub fn search_items(&self, args: &Value) -> Value {
        let (query, tags) = (args.get_text("query").trim().to_lowercase(), args.get_strings("tags"));
        let found = self.items.iter().filter(|item| {
            let blocker = if self.is_new { item.get_text("blocker") } else { "" };
            let text =
                [item.get_text("title"), item.get_text("description"), &item.get_strings("tags").join("\n"), blocker]
                    .join("\n");
            let has_tag = |tag: &String| item.get_strings("tags").iter().any(|own| own.eq_ignore_ascii_case(tag));
            (!args.has_text("status") || item["status"] == args["status"])
                && (tags.is_empty() || tags.iter().any(has_tag))
                && text.to_lowercase().contains(&query)
        });
        self.paginate_rows(found.map(|item| self.render_row(item, args)).collect(), args)
    }

    pub fn get_backlog(&self, args: &Value) -> Value {
        let is_ready = |item: &Value| !item.has_text("blocker") && self.list_open_prerequisites(item).is_empty();
        let mut items: Vec<_> = self.items.iter().filter(|item| is_waiting(item)).collect();
        items.sort_by_key(|item| (!is_ready(item), -self.compute_score(item)));
        let rows = items.into_iter().map(|item| {
            self.render_row(item, args).with_fields(json!({
                "ready": is_ready(item), "blocked_by": self.list_open_prerequisites(item), "unblocks": self.count_dependants(item),
                "score": self.compute_score(item) as f64 / 10.0,
            }))
        });
        self.paginate_rows(rows.collect(), args)
    }

    pub fn list_related_work(&self, index: usize) -> Value {
        let item = &self.items[index];
        let related = self.items.iter().filter(|other| other["id"] != item["id"]).filter_map(|other| {
            let (shared_paths, types) = (
                find_overlapping_paths(&item.get_strings("touchpoints"), &other.get_strings("touchpoints")),
                self.list_link_types(item, other),
            );
            let for_links = if types.contains(&"dependency".into()) { 3 } else { types.len().min(1) };
            let score = 2 * shared_paths.len() + for_links;
            (score > 0).then(|| {
                self.render_item(other)
                    .with_fields(json!({"score": score, "shared": shared_paths, "link_types": types}))
            })
        });
        let mut results: Vec<_> = related.collect();
        results.sort_by_key(|row| std::cmp::Reverse(row["score"].as_u64()));
        json!({"results": results})
    }

    pub fn create_item(&mut self, args: &Value) -> Value {
        self.add_item(&json!({"status": "backlog", "effort": 0}).with_fields(args.select_fields(WRITABLE_FIELDS)))
    }

    pub fn link_items(&mut self, args: &Value) -> Reply {
        self.find_item_index(args.get_text("a")).and(self.find_item_index(args.get_text("b")))?;
        let link =
            json!({"id": self.links.len() + 1, "type": "dependency"}).with_fields(args.select_fields("a b type"));
        self.links.push(["a", "b", "type"].map(|name| link.get_string(name)));
        Ok(link)
    }

    pub fn update_item(&mut self, index: usize, args: &Value) -> Reply {
        let (item, mut changes) = (&self.items[index], args.select_fields(WRITABLE_FIELDS));
        if args.get("evidence").is_some() {
            let kept = if self.is_new { item.get_list("evidence") } else { &[] };
            changes["evidence"] = json!([kept, &self.normalize_evidence(args)?].concat());
        }
        if self.is_new {
            let added = args.get_list("touchpoints").iter().filter(|path| !item.get_list("touchpoints").contains(path));
            changes["touchpoints"] = item.get_list("touchpoints").iter().chain(added).cloned().collect();
        }
        self.items[index].set_fields(&changes.with_fields(json!({"is_untouched": false})));
        self.link_by_code(index);
        Ok(self.render_item(&self.items[index]))
    }

    /// Returns the evidence in `args` as the server stores it.
    pub fn normalize_evidence(&self, args: &Value) -> Reply<Vec<Value>> {
        let mut kept = Vec::new();
        for sent in args.get_list("evidence") {
            let mut entry =
                json!({"kind": "note", "detail": sent.get_text("detail").trim(), "url": sent.get_text("url").trim()});
            let is_complete = sent.has_text("claim") && sent.has_text("mutation") && sent["tests_failed"].is_u64();
            match sent.get_text("kind") {
                "attestation" if self.is_new => {
                    return create_error("unauthorized", "an attestation needs the gate scope");
                }
                "test" | "url" | "screenshot" | "health" => entry.set_fields(&sent.select_fields("kind")),
                "sabotage" if is_complete => entry.set_fields(&sent.select_fields("kind claim mutation tests_failed")),
                _ => {}
            }
            if sent["kind"] == "sabotage" && !entry.has_text("detail") {
                entry["detail"] = json!(format!("sabotage of {}", sent.get_text("claim")));
            }
            if self.is_new {
                entry.set_fields(&sent.select_fields("commit"));
            }
            kept.extend((entry.has_text("detail") || entry.has_text("url")).then_some(entry));
        }
        Ok(kept)
    }
}
