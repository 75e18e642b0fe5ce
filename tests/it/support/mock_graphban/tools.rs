//! Which tools exist, and what arguments they take.

use serde_json::{Map, Value, json};

use super::state::*;

/// A tool and its arguments, of which `*` marks the required. What follows `|` is only on `New`.
const TOOLS: &str = "\
get_context
register_agent label role_hint worktree branch capabilities enrolment_code parent_agent_id
mint_enrolment agent_id* role* wave | review_only scope
retire_wave agent_id* wave
fleet_status agent_id
collision_clusters project_id status | prd_id holds
propose_allocation project_id
search_items project_id query status tags fields limit offset
get_backlog project_id fields limit offset
get_item_details id*
related_work id*
claim_cluster agent_id max_items lease_seconds wait_seconds
claim_next project_id agent_id skip lease_seconds wait_seconds
heartbeat agent_id id | status files
update_item id* agent_id status evidence touchpoints blocker tags title description effort fidelity prd_id prd_section | branch
release_item id* agent_id to_status
claim_review agent_id skip wait_seconds
sign_off id* agent_id evidence | commit
bounce id* reason* agent_id
create_item project_id title* description tags touchpoints effort status fidelity prd_id prd_section idempotency_key
link_items project_id a* b* type reason idempotency_key
search_memory project_id query* top_k include_candidates
search_code project_id query* top_k
get_code_map project_id kind
code_neighbors project_id path*
| delegate id* lane tier agent_id note seat wave scope bound_only acknowledge_reach";

/// The rows of `tools/list`.
pub fn list_tools(is_new: bool) -> impl Iterator<Item = Value> {
    TOOLS.lines().filter_map(move |line| {
        let mut words = line.split(' ').take_while(|word| is_new || *word != "|").filter(|word| *word != "|");
        let name = words.next()?;
        let required: Vec<_> = words.clone().filter_map(|word| word.strip_suffix('*')).collect();
        let arguments = words.map(|word| word.trim_end_matches('*'));
        let properties: Map<_, _> =
            arguments.map(|argument| (argument.into(), get_argument_schema(name, argument))).collect();
        let schema = json!({"type": "object", "properties": properties, "required": required});
        Some(json!({"name": name, "description": name.replace('_', " "), "inputSchema": schema}))
    })
}

fn get_argument_schema(tool: &str, argument: &str) -> Value {
    let one_of = |values: &str| json!({"type": "string", "enum": values.split(' ').collect::<Vec<_>>()});
    match argument {
        "status" if ["heartbeat", "collision_clusters"].contains(&tool) => json!({"type": "string"}),
        "status" | "to_status" => one_of("backlog next in_progress review done blocked"),
        "role" => one_of("planner worker reviewer all-in-one"),
        "role_hint" => one_of("planner worker reviewer"),
        "fields" => one_of("lean full"),
        "fidelity" => one_of("low high"),
        "type" => one_of("dependency code semantic tag"),
        "capabilities" => json!({"type": "object"}),
        "evidence" => json!({"type": "array", "items": {"type": "object"}}),
        "tags" | "touchpoints" | "skip" | "files" => json!({"type": "array", "items": {"type": "string"}}),
        "effort" | "limit" | "offset" | "max_items" | "lease_seconds" | "wait_seconds" | "top_k" => {
            json!({"type": "integer"})
        }
        "review_only" | "holds" | "seat" | "bound_only" | "acknowledge_reach" | "include_candidates" => {
            json!({"type": "boolean"})
        }
        _ => json!({"type": "string"}),
    }
}

/// Validates `arguments` against the schema of the tool `name`. Unknown arguments are dropped silently.
pub fn validate_arguments(is_new: bool, name: &str, arguments: &Value) -> Reply {
    let Some(tool) = list_tools(is_new).find(|tool| tool["name"] == name) else {
        return create_error("validation", format!("unknown tool: {name}"));
    };
    if let Some(missing) =
        tool["inputSchema"].get_strings("required").iter().find(|name| arguments.get_text(name).is_empty())
    {
        return create_error("validation", format!("{name} needs {missing}"));
    }
    // The role gate reads this whatever the schema says.
    let mut accepted = json!({"agent_id": arguments["agent_id"]});
    for (argument, schema) in tool["inputSchema"]["properties"].as_object().unwrap() {
        let Some(value) = arguments.get(argument) else { continue };
        let kind = match value {
            // The real server treats these nulls as values.
            Value::Null if ["limit", "offset", "query", "lease_seconds"].contains(&argument.as_str()) => {
                return create_error("internal", format!("{name} crashed"));
            }
            Value::Null if argument == "to_status" => {
                accepted[argument] = json!("in_progress");
                continue;
            }
            Value::Null => continue,
            Value::Bool(_) => "boolean",
            Value::Number(number) if number.is_f64() => "number",
            Value::Number(_) => "integer",
            Value::String(_) => "string",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        };
        if schema["type"] != kind || schema["enum"].as_array().is_some_and(|allowed| !allowed.contains(value)) {
            return create_error("validation", format!("invalid {argument}: {value}"));
        }
        accepted[argument] = value.clone();
    }
    Ok(accepted)
}
