//! The variables, state directory and paths that an agent's CLI needs in a slot.

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use super::agent_command::AgentCommand;
use crate::{
    child::CredentialSync,
    model::{PathContext, Result, Variables},
    sandbox::{AgentAccess, SandboxPolicy, known_paths},
    vendor::AgentInvocation,
};

impl AgentCommand {
    /// Gives the agent an account's `token` and no other credential: none of the vendor's other variables, none from
    /// the user's settings, and no login file. Has no effect if the vendor takes no token.
    pub fn with_token(self, token: &str) -> Self {
        let Some(name) = self.vendor.token_variable else { return self };
        // Probe commands outside a job also see only the token.
        let credential_variables = self.list_credential_variables(&Variables::new());
        let environment = self.environment.without_variables(&credential_variables).with_variable(name, token);
        Self { environment, has_token: true, ..self }
    }

    /// Whether the CLI gets a state directory in its slot, instead of the user's.
    pub(crate) fn needs_private_state(&self, base_policy: &SandboxPolicy) -> bool {
        self.vendor.state.as_ref().is_some_and(|it| it.is_always_private || base_policy.is_confined() || self.has_token)
    }

    /// Populates the CLI's private state directory, through `write_private_file`. Returns the access that the CLI needs,
    /// and the login file that its keeper must synchronize.
    pub(crate) fn build_agent_environment(
        &self,
        base_policy: &SandboxPolicy,
        variables: &Variables,
        invocation: &AgentInvocation<'_>,
        write_private_file: impl Fn(&Path, &str) -> Result<()>,
    ) -> Result<(AgentAccess, Option<CredentialSync>)> {
        let mut environment = self.merge_variables(base_policy, variables, invocation);
        let mut readable = self.list_program_files();
        let (Some(state), Some(private_directory)) = (&self.vendor.state, invocation.state_directory) else {
            return Ok((AgentAccess { environment, readable, writable: Vec::new() }, None));
        };
        let user_directory = state.resolve_path(variables).unwrap_or_default();
        let prepare_path = |name: &str| {
            let path = private_directory.join(name);
            fs::create_dir_all(path.parent().unwrap_or(private_directory)).with_path(&path).map(|()| path)
        };
        fs::create_dir_all(private_directory).with_path(private_directory)?;
        for &(variable, entry) in state.mirrored {
            let mirror = if variable == state.variable {
                private_directory.to_owned()
            } else {
                private_directory.join(variable)
            };
            let source = known_paths::expand_path(&format!("${variable}"), variables);
            mirror_directory(source, &mirror, entry).with_path(&mirror)?;
            environment = environment.with_variable(variable, mirror);
        }
        for (name, text) in (state.build_settings)(variables, invocation) {
            write_private_file(&prepare_path(name)?, &text)?;
        }
        for name in state.user_instructions.iter().filter(|name| user_directory.join(name).exists()) {
            symlink(user_directory.join(name), prepare_path(name)?).with_path(private_directory)?;
            readable.push(user_directory.join(name));
        }
        readable.extend(state.programs.iter().map(|name| user_directory.join(name)));
        let credential_sync = match state.login.as_ref().filter(|_| !self.has_token) {
            Some(file) => Some(CredentialSync::new(
                user_directory.join(file.name),
                prepare_path(file.name)?,
                file.refresh_token_pointer,
                file.refreshable_keys,
                (file.select_entry)(invocation),
            )),
            None => None,
        };
        let environment = environment.with_variable(state.variable, private_directory);
        Ok((AgentAccess { environment, readable, writable: vec![private_directory.to_owned()] }, credential_sync))
    }

    fn merge_variables(
        &self,
        base_policy: &SandboxPolicy,
        variables: &Variables,
        invocation: &AgentInvocation<'_>,
    ) -> SandboxPolicy {
        let mut environment = self.environment.clone().with_overlay(base_policy);
        for (name, value) in (self.vendor.build_job_variables)(invocation) {
            environment = environment.with_variable(&name, value);
        }
        // This comes last, since `--pass-env` or the user's settings may have added another credential.
        let token = self.vendor.token_variable.and_then(|name| Some((name, self.environment.get_variable(name)?)));
        let Some((name, token)) = token.filter(|_| self.has_token) else { return environment };
        environment.without_variables(&self.list_credential_variables(variables)).with_variable(name, token)
    }

    fn list_credential_variables(&self, variables: &Variables) -> Vec<String> {
        self.vendor.state.as_ref().map_or_default(|state| (state.list_credential_variables)(variables))
    }

    /// The files named in the arguments, and the program or the `node_modules` directory that contains it.
    fn list_program_files(&self) -> Vec<PathBuf> {
        let program = self.program.canonicalize().unwrap_or_default();
        let package = program.ancestors().filter(|path| path.ends_with("node_modules")).last().map(Path::to_owned);
        let files = self.arguments.iter().map(PathBuf::from).filter(|path| path.is_absolute() && path.is_file());
        files.chain([package.unwrap_or(program)]).collect()
    }
}

/// Links each entry of `source` into `mirror`, except `private_entry`, which becomes an empty directory.
fn mirror_directory(source: Option<PathBuf>, mirror: &Path, private_entry: &str) -> io::Result<()> {
    fs::create_dir_all(mirror.join(private_entry))?;
    let entries = source.into_iter().flat_map(fs::read_dir).flatten().flatten();
    entries
        .filter(|entry| entry.file_name() != private_entry)
        .try_for_each(|entry| symlink(entry.path(), mirror.join(entry.file_name())))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{config::options::AgentOptions, vendor::VENDORS};

    /// Each of the user's credentials is `user-secret`.
    const HOME_FILES: [(&str, &str); 12] = [
        (".claude/settings.json", r#"{"apiKeyHelper": "user-secret", "env": {"ANTHROPIC_AUTH_TOKEN": "user-secret"}}"#),
        (".claude.json", r#"{"primaryApiKey": "user-secret"}"#),
        (
            ".codex/config.toml",
            "model_provider = 'own'\n[model_providers.own]\nenv_key = 'OWN'\nexperimental_bearer_token = 'user-secret'",
        ),
        (".gemini/.env", "GEMINI_API_KEY=user-secret\nGOOGLE_API_KEY=user-secret"),
        (".gemini/settings.json", r#"{"security": {"auth": {"selectedType": "oauth-personal"}}}"#),
        (".qwen/.env", "OPENAI_API_KEY=user-secret"),
        (
            ".qwen/settings.json",
            r#"{"env": {"OWN": "user-secret"}, "security": {"auth": {"apiKey": "user-secret"}}, "modelProviders":
                {"openai": [{"id": "m", "envKey": "OWN", "generationConfig": {"customHeaders": {"Key": "user-secret"}}}]}}"#,
        ),
        (
            ".config/opencode/opencode.json",
            r#"{"model": "openai/m", "provider": {"openai": {"options": {"apiKey": "{env:OWN}", "headers": {"Key": "user-secret"}}}}}"#,
        ),
        (".local/share/opencode/auth.json", r#"{"openai": {"type": "api", "key": "user-secret"}}"#),
        (".grok/auth.json", r#"{"xai": {"key": "user-secret"}}"#),
        (".config/cursor/auth.json", r#"{"accessToken": "user-secret"}"#),
        (".codex/auth.json", r#"{"OPENAI_API_KEY": "user-secret"}"#),
    ];
    const KEY_VARIABLES: &str = "OWN ANTHROPIC_API_KEY CLAUDE_CODE_OAUTH_TOKEN CLAUDE_CODE_USE_BEDROCK CODEX_API_KEY \
        OPENAI_API_KEY GOOGLE_API_KEY XAI_API_KEY GROK_CODE_XAI_API_KEY CURSOR_API_KEY DEEPSEEK_API_KEY";

    #[test]
    fn account_token_replaces_every_other_credential() {
        let root = tempfile::tempdir().unwrap();
        let home = root.path().join("home");
        for (path, text) in HOME_FILES {
            fs::create_dir_all(home.join(path).parent().unwrap()).unwrap();
            fs::write(home.join(path), text).unwrap();
        }
        let mut variables: Variables =
            KEY_VARIABLES.split_whitespace().map(|name| (name.into(), "user-secret".into())).collect();
        variables.extend([("HOME".into(), home.display().to_string()), ("PATH".into(), "/usr/bin:/bin".into())]);
        for vendor in VENDORS.iter().filter(|vendor| vendor.state.is_some()) {
            let Some(token_variable) = vendor.token_variable else { continue };
            let options =
                AgentOptions { adapter: Some(vendor.name.into()), binary: Some("sh".into()), ..Default::default() };
            // Unconfined, and with the vendor's key given to --pass-env.
            let base_policy = SandboxPolicy::from_allowed_variables(&variables, &[token_variable.into()]);
            let prepare_agent = |agent: &AgentCommand| {
                let slot_directory = root.path().join(format!("{}-{}", vendor.name, agent.has_token));
                let state_directory = agent.needs_private_state(&base_policy).then(|| slot_directory.join("state"));
                let write_file = |path: &Path, text: &str| fs::write(path, text).with_path(path);
                let invocation = AgentInvocation {
                    has_token: agent.has_token,
                    state_directory: state_directory.as_deref(),
                    variables: Some(&variables),
                    ..AgentInvocation::default()
                };
                let (access, login) =
                    agent.build_agent_environment(&base_policy, &variables, &invocation, write_file).unwrap();
                let entries = walkdir::WalkDir::new(slot_directory).into_iter().flatten();
                let files = entries.filter(|entry| entry.file_type().is_file());
                let mut visible_text: String = files.flat_map(|file| fs::read_to_string(file.path())).collect();
                let mut command = std::process::Command::new("sh");
                access.environment.apply_variables(&mut command);
                visible_text.extend(command.get_envs().filter_map(|(_, value)| value?.to_str()));
                (visible_text, access.environment, login.is_some(), state_directory.is_some())
            };
            let agent = AgentCommand::from_options(&options, &variables, &[]).unwrap();
            assert!(prepare_agent(&agent).0.contains("user-secret"), "{}", vendor.name);
            let (text, environment, has_login, is_private) = prepare_agent(&agent.with_token("account-token"));
            assert!(!text.contains("user-secret") && !text.contains("oauth-personal"), "{text}");
            assert_eq!(
                (environment.get_variable(token_variable), has_login, is_private),
                (Some(&"account-token".into()), false, true)
            );
        }
    }
}
