//! The published schemas. The report's is generated from its type; those of the TOML files are checked against the parser.

use std::{collections::BTreeSet, fs, path::PathBuf};

use schemars::{Schema, generate::SchemaSettings, transform::transform_subschemas};
use serde_json::{Value, json};

use crate::support::{Fixture, ProcessOutput, Reason, create_repo_with_forge, run_mixed_wave};

const PROJECT: &str = "backlog = 'BACKLOG.md'\nverify = 'true'\nsetup = 'true'\nkeep = ['target']\n";
const FLEET: &str = r#"
auto_disable = false
[accounts.work]
provider = "claude"
token_file = "~/token"
[providers.claude]
binary = "worker"
account = "work"
models = { cheap = "small", frontier = "large" }
strength = 80
max_workers = 2
effort = "high"
[providers.local]
enabled = false
default = false
api = "openai"
url = "http://127.0.0.1:9/v1"
key_env = "LOCAL_KEY"
model = "small"
vendor = "qwen"
turns = 40
window = 32000
[providers.mine]
command = ["worker"]
reports_usage = true
pass_env = "MINE"
[routing]
judges = ["claude@work:large", "mine"]
steps = { build = "mine" }
kinds = { docs = ["mine"] }
tiers = { frontier = "claude" }
accounts = "round-robin"
"#;

fn get_schema_path(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(format!("schemas/{name}.schema.json"))
}

fn read_schema(name: &str) -> Value {
    serde_json::from_slice(&fs::read(get_schema_path(name)).unwrap()).unwrap()
}

fn validate_instance(name: &str, instance: &Value) -> Result<(), String> {
    jsonschema::validate(&read_schema(name), instance).map_err(|error| error.to_string())
}

/// Runs a command that parses `text` as the file with the schema `name`.
fn parse_with_binary(repo: &Fixture, name: &str, text: &str) -> ProcessOutput {
    if name == "fleet" {
        repo.write_fleet_file(text);
        repo.run_gbfleet("until --dry-run -- worker")
    } else {
        repo.write_file("gbfleet.toml", text);
        repo.run_gbfleet("items")
    }
}

/// The types accept unknown keys, so that they can read a later release's report. The schema describes this release's.
fn forbid_unknown_keys(schema: &mut Schema) {
    let is_flattened_variant = schema.get("properties").is_some_and(|keys| keys["state"].get("const").is_some());
    if schema.get("properties").is_some() && !is_flattened_variant {
        let keyword = if schema.get("oneOf").is_some() { "unevaluatedProperties" } else { "additionalProperties" };
        schema.insert(keyword.into(), false.into());
    }
    transform_subschemas(&mut forbid_unknown_keys, schema);
}

#[test]
fn report_schema_is_generated_from_the_report_type() {
    let generator = SchemaSettings::draft2020_12().for_serialize().with_transform(forbid_unknown_keys).into_generator();
    let generated = generator.into_root_schema_for::<gbfleet::model::Report>();
    if std::env::var_os("UPDATE_SCHEMAS").is_some() {
        fs::write(get_schema_path("report"), serde_json::to_string_pretty(&generated).unwrap() + "\n").unwrap();
    }
    assert!(generated == read_schema("report"), "regenerate it with `UPDATE_SCHEMAS=1 cargo test --test it schemas`");
}

#[test]
fn real_reports_are_valid() {
    let (repo, run) = run_mixed_wave();
    let (forge_repo, _forge) = create_repo_with_forge("- [ ] A1 First\n");
    let limited_repo = Fixture::with_items(1);
    limited_repo.set_script(
        "any.build",
        r#"echo '{"type":"result","is_error":true,"result":"Claude AI usage limit reached"}'"#,
    );
    let reports = [
        run.json,
        repo.run_gbfleet("until --no-such-flag").assert_exit(Reason::Config, 2).json,
        forge_repo.run_wave("--land pr --candidates 2").assert_exit(Reason::IdleWithWaits, 0).json,
        limited_repo.run_claude_wave("").assert_exit(Reason::VendorLimit, 1).json,
    ];
    for report in &reports {
        assert_eq!(validate_instance("report", report), Ok(()));
    }
}

#[test]
fn report_with_an_unknown_or_missing_key_is_invalid() {
    let report = run_mixed_wave().1.json;
    let pointers = [
        "",
        "/spend",
        "/spend/by_child/0",
        "/items/0",
        "/items/0/verdicts/0",
        "/items/0/verdicts/0/judge",
        "/items/2/hold",
    ];
    for pointer in pointers {
        let mut extended = report.clone();
        extended.pointer_mut(pointer).unwrap()["unknown_key"] = json!(1);
        assert!(validate_instance("report", &extended).is_err(), "{pointer}");
        for key in report.pointer(pointer).unwrap().as_object().unwrap().keys() {
            let mut reduced = report.clone();
            reduced.pointer_mut(pointer).unwrap().as_object_mut().unwrap().remove(key);
            assert!(validate_instance("report", &reduced).is_err(), "{pointer}/{key}");
        }
    }
}

#[test]
fn file_schemas_list_the_keys_that_the_parser_accepts() {
    let tables = [
        ("fleet", "", ""),
        ("fleet", "[providers.claude]", "/$defs/provider"),
        ("fleet", "[providers.claude.models]", "/$defs/provider/properties/models"),
        ("fleet", "[accounts.work]", "/$defs/account"),
        ("fleet", "[routing]", "/$defs/routing"),
        ("fleet", "[routing.steps]", "/$defs/routing/properties/steps"),
        ("fleet", "[routing.kinds]", "/$defs/routing/properties/kinds"),
        ("fleet", "[routing.tiers]", "/$defs/routing/properties/tiers"),
        ("gbfleet", "", ""),
    ];
    let repo = Fixture::with_items(1);
    for (name, table, pointer) in tables {
        let stderr = parse_with_binary(&repo, name, &format!("{table}\nzzzzzzzz = 1\n")).stderr;
        let key_list = stderr.split_once("The keys are ").unwrap_or_else(|| panic!("{stderr}")).1;
        let schema = read_schema(name);
        let schema_keys = schema.pointer(pointer).unwrap()["properties"].as_object().unwrap().keys();
        let expected = BTreeSet::from_iter(schema_keys.map(String::as_str));
        assert_eq!(BTreeSet::from_iter(key_list.trim_end().split(", ")), expected, "{name} {table}");
    }
}

#[test]
fn file_is_valid_exactly_if_the_parser_accepts_it() {
    let repo = Fixture::with_items(1);
    repo.install_program("claude", "#!/bin/sh\nexec worker \"$@\"");
    assert_eq!(repo.run_gbfleet("fleet init").exit_code, 0);
    let written = fs::read_to_string(repo.root.join("home/.config/gbfleet/fleet.toml")).unwrap();
    repo.run_shell("umask 077; echo an-example-token >~/token");
    let files = [
        ("fleet", &*written, true),
        ("fleet", FLEET, true),
        ("fleet", "[providers.claude]\nmax_workers = 0", false),
        ("fleet", "[accounts.work]\nprovider = 'claude'", false),
        ("fleet", "[routing]\naccounts = 'random'", false),
        ("gbfleet", include_str!("../../examples/demo/project/gbfleet.toml"), true),
        ("gbfleet", PROJECT, true),
        ("gbfleet", "verify = 1", false),
        ("gbfleet", "verfy = 'true'", false),
    ];
    for (name, text, is_valid) in files {
        let run = parse_with_binary(&repo, name, text);
        assert_eq!(run.exit_code == 0, is_valid, "{text}\n{}", run.stderr);
        let validation = validate_instance(name, &toml::from_str(text).unwrap());
        assert_eq!(validation.is_ok(), is_valid, "{text}\n{validation:?}");
    }
}
