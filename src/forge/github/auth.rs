//! Resolves a remote's API root and token. A token is sent only to the host that it is configured for.

use std::{
    io::Read,
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use reqwest::Url;
use secrecy::SecretString;

use crate::{
    forge::remote_url::RemoteUrl,
    model::{OWN_SECRET_VARIABLES, Variables},
    util::http::is_loopback,
};

const PUBLIC_HOST: &str = "github.com";
const CLOUD_TOKEN_VARIABLES: [&str; 2] = ["GH_TOKEN", "GITHUB_TOKEN"];
const SERVER_TOKEN_VARIABLES: [&str; 2] = ["GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN"];
/// `gh` blocks on a prompt if the keyring is locked.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(10);

/// Runs a program with arguments, and returns its stdout if it succeeds.
type CommandRunner<'a> = &'a dyn Fn(&str, &[&str]) -> Option<String>;

pub(super) struct GitHubCredentials {
    pub(super) host: String,
    pub(super) api_root: Url,
    pub(super) token: SecretString,
    /// The variable or program that supplied `token`, for hints.
    pub(super) token_source: &'static str,
}

impl GitHubCredentials {
    pub fn find_credentials(remote: &RemoteUrl, variables: &Variables) -> Result<Self, String> {
        Self::resolve_credentials(remote, variables, &|program, arguments| {
            read_command_output(program, arguments, variables)
        })
    }

    fn resolve_credentials(
        remote: &RemoteUrl,
        variables: &Variables,
        run_command: CommandRunner<'_>,
    ) -> Result<Self, String> {
        let host = resolve_host(remote, run_command);
        let names = list_token_variables(&host, variables);
        let from_environment = names.iter().find_map(|&name| Some((name, get_variable(variables, name)?.to_owned())));
        let read_gh_token =
            || run_command("gh", &["auth", "token", "--hostname", &host]).map(|token| token.trim().to_owned());
        let found =
            from_environment.or_else(|| Some(("gh's login", read_gh_token().filter(|token| !token.is_empty())?)));
        let (token_source, token) = found.ok_or_else(|| describe_missing_token(&host, &names))?;
        if !token.chars().all(|c| c.is_ascii_graphic()) {
            return Err(format!(
                "{token_source} contains whitespace or a non-ASCII character; set it to the token alone"
            ));
        }
        Ok(Self { api_root: resolve_api_root(&host, remote.port, variables)?, host, token: token.into(), token_source })
    }
}

fn get_variable<'a>(variables: &'a Variables, name: &str) -> Option<&'a str> {
    variables.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
}

/// The value of variable `name` is a URL or a bare host name.
fn parse_url_variable(variables: &Variables, name: &str) -> Option<Url> {
    let value = get_variable(variables, name)?;
    Url::parse(&if value.contains("://") { value.to_owned() } else { format!("https://{value}") }).ok()
}

fn find_url_for_host(variables: &Variables, name: &str, host: &str) -> Option<Url> {
    parse_url_variable(variables, name).filter(|url| url.host_str() == Some(host))
}

/// Whether the `GITHUB_*` variables refer to `host`.
fn is_configured_server(host: &str, variables: &Variables) -> bool {
    match get_variable(variables, "GITHUB_SERVER_URL") {
        Some(_) => find_url_for_host(variables, "GITHUB_SERVER_URL", host).is_some(),
        None => host == PUBLIC_HOST,
    }
}

fn is_cloud(host: &str) -> bool {
    host == PUBLIC_HOST || host.ends_with(".ghe.com")
}

/// Resolves an SSH alias of github.com, which is common with two accounts. `ssh -G` makes no connection.
fn resolve_host(remote: &RemoteUrl, run_command: CommandRunner<'_>) -> String {
    let is_public = |host: &str| matches!(host, PUBLIC_HOST | "www.github.com" | "ssh.github.com");
    let is_alias = || {
        let settings = run_command("ssh", &["-G", &remote.host]).unwrap_or_default();
        settings.lines().filter_map(|line| line.strip_prefix("hostname ")).any(is_public)
    };
    if is_public(&remote.host) || (remote.is_ssh && is_alias()) { PUBLIC_HOST.to_owned() } else { remote.host.clone() }
}

/// Returns the variables that can hold the token for `host`, in `gh`'s order. A token does not identify its host,
/// so a host other than github.com gets one only if another variable names that host.
fn list_token_variables(host: &str, variables: &Variables) -> Vec<&'static str> {
    let is_configured = is_configured_server(host, variables);
    if host != PUBLIC_HOST && !is_configured && find_url_for_host(variables, "GH_HOST", host).is_none() {
        return Vec::new();
    }
    // In Actions, GITHUB_TOKEN is for the server that runs the workflow.
    let in_actions = get_variable(variables, "GITHUB_ACTIONS") == Some("true");
    let mut names = if is_cloud(host) { CLOUD_TOKEN_VARIABLES } else { SERVER_TOKEN_VARIABLES }.to_vec();
    if in_actions {
        names.retain(|&name| name != "GITHUB_TOKEN");
        names.extend(is_configured.then_some("GITHUB_TOKEN"));
    }
    names
}

fn describe_missing_token(host: &str, names: &[&str]) -> String {
    let login_command = format!("`gh auth login --hostname {host}`");
    match names.first() {
        Some(name) => format!("there is no token for {host}; set {name}, or run {login_command}"),
        None if is_cloud(host) => {
            format!("there is no token for {host}; set GH_HOST={host} and GH_TOKEN, or run {login_command}")
        }
        None => format!(
            "{host} is not known to be GitHub; if it is, set GH_HOST={host} and GH_ENTERPRISE_TOKEN, \
             or run {login_command}"
        ),
    }
}

fn resolve_api_root(host: &str, port: Option<u16>, variables: &Variables) -> Result<Url, String> {
    if get_variable(variables, "GITHUB_API_URL").is_some() && is_configured_server(host, variables) {
        let is_safe = |url: &Url| url.scheme() == "https" || (url.scheme() == "http" && is_loopback(url));
        let root = parse_url_variable(variables, "GITHUB_API_URL")
            .filter(is_safe)
            .ok_or("GITHUB_API_URL is not an https URL; correct or unset it")?;
        // A URL that is set for an Enterprise Server must not receive the token for github.com.
        if host != PUBLIC_HOST || is_loopback(&root) {
            return Ok(root);
        }
    }
    let configured_port =
        ["GITHUB_SERVER_URL", "GH_HOST"].iter().find_map(|name| find_url_for_host(variables, name, host)?.port());
    let root = match port.or(configured_port) {
        _ if is_cloud(host) => format!("https://api.{host}"),
        Some(port) => format!("https://{host}:{port}/api/v3"),
        None => format!("https://{host}/api/v3"),
    };
    Url::parse(&root).map_err(|_| format!("{host} is not a valid host name; correct the remote URL"))
}

fn read_command_output(program: &str, arguments: &[&str], variables: &Variables) -> Option<String> {
    // If a token variable is set, `gh` prints it for any host.
    let is_token = |name: &str| CLOUD_TOKEN_VARIABLES.contains(&name) || SERVER_TOKEN_VARIABLES.contains(&name);
    let mut command = Command::new(which::which_in_global(program, variables.get("PATH")).ok()?.next()?);
    command
        .args(arguments)
        .env_clear()
        .envs(variables.iter().filter(|(name, _)| !is_token(name) && !OWN_SECRET_VARIABLES.contains(&name.as_str())));
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    tracing::debug!(program, ?arguments, pid = child.id(), "started a command");
    let stdout = child.stdout.take()?;
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(std::io::read_to_string(stdout.take(64 << 10))));
    let deadline = std::time::Instant::now() + COMMAND_TIMEOUT;
    let output = receiver.recv_timeout(COMMAND_TIMEOUT);
    while matches!(child.try_wait(), Ok(None)) && std::time::Instant::now() < deadline {
        thread::sleep(Duration::from_millis(2));
    }
    let _ = child.kill();
    child.wait().ok().filter(|status| status.success()).and(output.ok()?.ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PUBLIC_URL: &str = "https://user:hunter2@github.com/a/b";
    const SERVER_URL: &str = "git@git.example:a/b.git";
    const ACTIONS: &str = "GITHUB_ACTIONS=true GITHUB_SERVER_URL=https://git.example GITHUB_TOKEN=job";

    fn parse_variables(text: &str) -> Variables {
        text.split(' ').filter_map(|pair| pair.split_once('=')).map(|(a, b)| (a.into(), b.into())).collect()
    }

    /// Returns `TOKEN ROOT`, or the error. `gh` is logged in to `known.example`, and `work` is an SSH alias.
    fn resolve_for_test(url: &str, environment: &str) -> String {
        let run_command = |_: &str, arguments: &[&str]| match arguments {
            ["auth", "token", "--hostname", "known.example"] => Some("stored\n".to_owned()),
            ["-G", "work"] => Some("user git\nhostname github.com\n".to_owned()),
            _ => None,
        };
        let credentials = GitHubCredentials::resolve_credentials(
            &RemoteUrl::parse_url(url).unwrap(),
            &parse_variables(environment),
            &run_command,
        );
        credentials.map_or_else(
            |reason| reason,
            |credentials| {
                format!("{} {}", secrecy::ExposeSecret::expose_secret(&credentials.token), credentials.api_root)
            },
        )
    }

    #[test]
    fn token_and_api_root_match_the_host() {
        for (url, environment, expected) in [
            (PUBLIC_URL, "GH_TOKEN=a GITHUB_TOKEN=b", "a https://api.github.com/"),
            (PUBLIC_URL, "GH_TOKEN= GITHUB_TOKEN=b", "b https://api.github.com/"),
            (PUBLIC_URL, "GH_TOKEN=a GITHUB_API_URL=http://127.0.0.1:9", "a http://127.0.0.1:9/"),
            ("ssh://git@ssh.github.com:443/a/b", "GH_TOKEN=a", "a https://api.github.com/"),
            ("work:a/b", "GH_TOKEN=a", "a https://api.github.com/"),
            ("https://co.ghe.com/a/b", "GH_HOST=co.ghe.com GH_TOKEN=a", "a https://api.co.ghe.com/"),
            (SERVER_URL, "GH_HOST=git.example GH_TOKEN=a GH_ENTERPRISE_TOKEN=e", "e https://git.example/api/v3"),
            (SERVER_URL, ACTIONS, "job https://git.example/api/v3"),
            (SERVER_URL, &format!("{ACTIONS} GITHUB_API_URL=https://api.example/v3"), "job https://api.example/v3"),
            ("https://known.example:8443/a/b", "GH_TOKEN=a", "stored https://known.example:8443/api/v3"),
        ] {
            assert_eq!(resolve_for_test(url, environment), expected, "{url} with {environment}");
        }
    }

    #[test]
    fn token_is_not_sent_to_another_host() {
        for (url, environment, expected) in [
            (SERVER_URL, "GH_TOKEN=a GH_ENTERPRISE_TOKEN=e", "git.example is not known to be GitHub"),
            (SERVER_URL, "GH_HOST=git.example GH_TOKEN=a GITHUB_TOKEN=b", "there is no token for git.example"),
            (SERVER_URL, "GITHUB_SERVER_URL=https://git.example GITHUB_TOKEN=b", "there is no token"),
            ("https://co.ghe.com/a/b", "GH_TOKEN=a", "there is no token for co.ghe.com"),
            ("https://github.com.example/a/b", "GH_TOKEN=a", "github.com.example is not known"),
            (PUBLIC_URL, ACTIONS, "there is no token for github.com"),
            (PUBLIC_URL, "GH_TOKEN=a GITHUB_API_URL=https://git.example/api/v3", "a https://api.github.com/"),
            (PUBLIC_URL, "GH_TOKEN=a GITHUB_API_URL=http://git.example", "GITHUB_API_URL is not an https URL"),
            (PUBLIC_URL, "GH_TOKEN=a\nb", "GH_TOKEN contains whitespace"),
        ] {
            let result = resolve_for_test(url, environment);
            assert!(result.starts_with(expected) && !result.contains("hunter2"), "{url} with {environment}: {result}");
        }
    }

    #[test]
    fn command_gets_no_token_and_must_succeed() {
        let environment = parse_variables("PATH=/usr/bin:/bin GH_ENTERPRISE_TOKEN=e GH_CONFIG_DIR=here");
        let output = read_command_output("sh", &["-c", "echo $GH_ENTERPRISE_TOKEN$GH_CONFIG_DIR"], &environment);
        assert_eq!(output.as_deref(), Some("here\n"));
        assert_eq!(read_command_output("sh", &["-c", "echo usage; exit 1"], &environment), None);
    }
}
