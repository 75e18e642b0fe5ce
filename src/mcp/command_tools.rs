//! The tools that run a gbfleet subcommand, so that each tool and its subcommand behave identically.

use std::{ffi::OsString, process::Stdio};

use serde_json::{Map, Value, json};

use super::tools::ToolDefinition;
use crate::{
    config::options::WaveLocation,
    model::{Error, ErrorKind, Result},
    util::text::truncate_middle,
};

/// Bounds a text reply, which goes into a model's context.
const MAX_REPLY_BYTES: usize = 64 << 10;

fn format_argument(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

pub(super) async fn call_command_tool(
    location: &WaveLocation,
    tool: &ToolDefinition,
    input: Map<String, Value>,
) -> Result<Value> {
    // Only the user may pass a flag outside the schema, such as `--no-sandbox`.
    if let Some(name) = input.keys().find(|name| !tool.has_input(name)) {
        return Err(Error::config(format_args!("tool {} has no input {name:?}", tool.name()), "See the tool's schema"));
    }
    let mut arguments: Vec<OsString> = tool.iter_fixed_arguments().map(Into::into).collect();
    // `until` inherits this server's flags, and the agent command after its `--`.
    let is_until = tool.name() == "until";
    let mut inherited = Vec::from_iter(std::env::args_os().skip(2).filter(|_| is_until)).into_iter();
    arguments.extend(inherited.by_ref().take_while(|word| word != "--"));
    if !is_until {
        arguments.extend(location.to_flags().into_iter().map(|(flag, value)| format!("{flag}={value}").into()));
    }
    let positional_names = Vec::from_iter(tool.iter_positional_inputs());
    for (name, value) in input.iter().filter(|(name, _)| !positional_names.contains(&name.as_str())) {
        let flag = format!("--{}", name.replace('_', "-"));
        arguments.extend(match value {
            Value::Bool(false) => None,
            Value::Bool(true) => Some(flag.into()),
            value => Some(format!("{flag}={}", format_argument(value)).into()),
        });
    }
    arguments.push("--".into());
    let positional_values = positional_names.iter().filter_map(|name| input.get(*name));
    arguments.extend(positional_values.map(|value| format_argument(value).into()).chain(inherited));
    tracing::debug!(tool = tool.name(), "running the tool's subcommand");
    run_subcommand(&arguments).await
}

async fn run_subcommand(arguments: &[OsString]) -> Result<Value> {
    let mut command = tokio::process::Command::new(std::env::current_exe().map_err(Error::internal)?);
    // The subcommand's stderr becomes the tool's error, which must not include log records.
    command.env_remove(crate::view::LOG_VARIABLE);
    let output =
        command.args(arguments).stdin(Stdio::null()).kill_on_drop(true).output().await.map_err(Error::internal)?;
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| truncate_middle(&String::from_utf8_lossy(bytes), MAX_REPLY_BYTES));
    match serde_json::from_slice::<Value>(&output.stdout) {
        // A wave's report is a successful result, whatever the exit code.
        Ok(json) if json.is_object() => Ok(json),
        Ok(json) if output.status.success() => Ok(json!({"result": json})),
        _ if output.status.success() => Ok(json!({"text": stdout})),
        _ => Err(Error::from_message(ErrorKind::Config, stderr.trim_prefix("error: ").replacen("\n  help: ", ". ", 1))),
    }
}
