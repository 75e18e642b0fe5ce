//! The well-known paths of credentials, devices and toolchain caches.

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::model::Variables;

/// Each pattern starts with `/`, `~` or a variable.
const CREDENTIAL_PATHS: &str = "\
    ~/.ssh ~/.gnupg ~/.netrc ~/.authinfo ~/.password-store ~/.pki ~/.env ~/.envrc ~/.secrets \
    $XDG_DATA_HOME/keyrings $XDG_DATA_HOME/kwalletd $XDG_CONFIG_HOME/op $XDG_CONFIG_HOME/1Password \
    $XDG_CONFIG_HOME/sops $XDG_CONFIG_HOME/age ~/.vault-token $XDG_RUNTIME_DIR /run/secrets $CREDENTIALS_DIRECTORY \
    ~/.aws $AWS_SHARED_CREDENTIALS_FILE $AWS_WEB_IDENTITY_TOKEN_FILE ~/.azure ~/.oci ~/.boto ~/.s3cfg \
    $XDG_CONFIG_HOME/gcloud $GOOGLE_APPLICATION_CREDENTIALS $XDG_CONFIG_HOME/doctl $XDG_CONFIG_HOME/rclone \
    ~/.kube $KUBECONFIG $XDG_CONFIG_HOME/helm ~/.docker $XDG_CONFIG_HOME/containers/auth.json \
    ~/.terraform.d/credentials.tfrc.json ~/.terraformrc ~/.pulumi/credentials.json ~/.fly/config.yml \
    ~/.railway/config.json $XDG_DATA_HOME/com.vercel.cli $XDG_CONFIG_HOME/netlify $XDG_CONFIG_HOME/.wrangler \
    $XDG_CONFIG_HOME/configstore $XDG_CONFIG_HOME/stripe \
    $XDG_CONFIG_HOME/gh $GH_CONFIG_DIR $XDG_CONFIG_HOME/hub $XDG_CONFIG_HOME/glab-cli $XDG_CONFIG_HOME/github-copilot \
    ~/.git-credentials $XDG_CONFIG_HOME/git/credentials $XDG_CACHE_HOME/git/credential $RUNNER_TEMP \
    ~/.pgpass ~/.pg_service.conf ~/.my.cnf ~/.mylogin.cnf \
    $CARGO_HOME/credentials $CARGO_HOME/credentials.toml ~/.pypirc $XDG_CONFIG_HOME/pypoetry/auth.toml \
    ~/.gem/credentials $XDG_DATA_HOME/gem/credentials $XDG_CONFIG_HOME/composer/auth.json \
    $XDG_CACHE_HOME/huggingface/token $XDG_CACHE_HOME/huggingface/stored_tokens \
    ~/.claude ~/.claude.json ~/.claude.json.backup $CLAUDE_CONFIG_DIR ~/.codex $CODEX_HOME ~/.gemini ~/.qwen \
    $GEMINI_CLI_HOME/.gemini $QWEN_HOME ~/.cursor $XDG_CONFIG_HOME/cursor ~/.grok $GROK_HOME ~/.dsh $DSH_HOME \
    ~/.graphban $XDG_CONFIG_HOME/opencode $XDG_DATA_HOME/opencode $OPENCODE_CONFIG \
    $XDG_CONFIG_HOME/gbfleet $XDG_STATE_HOME/gbfleet \
    ~/.mozilla ~/.thunderbird $XDG_CONFIG_HOME/google-chrome $XDG_CONFIG_HOME/chromium $XDG_CONFIG_HOME/BraveSoftware \
    ~/.bashrc ~/.bash_profile ~/.bash_login ~/.bash_aliases ~/.profile \
    ~/.zshrc ~/.zshenv ~/.zprofile ~/.zlogin $XDG_CONFIG_HOME/fish \
    ~/.bash_history ~/.zsh_history ~/.psql_history ~/.mysql_history ~/.python_history $XDG_DATA_HOME/fish \
    /dev";

const DEVICE_PATHS: &str =
    "/dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/ptmx /dev/pts /dev/shm";

/// Maps a program to its cache paths. A toolchain's home directory is never listed, since it contains executables and
/// settings that the user runs. A pattern that ends in `/` is a directory.
const CACHE_PATHS: [(&str, &str); 12] = [
    ("cargo", "$CARGO_HOME/registry/ $CARGO_HOME/git/ $CARGO_HOME/.package-cache $CARGO_HOME/.package-cache-mutate"),
    ("npm", "$npm_config_cache/ $XDG_CACHE_HOME/node/ $XDG_CACHE_HOME/node-gyp/"),
    ("pnpm", "$PNPM_HOME/store/ $XDG_CACHE_HOME/pnpm/ $XDG_STATE_HOME/pnpm/"),
    ("yarn", "$XDG_CACHE_HOME/yarn/ ~/.yarn/berry/"),
    ("bun", "~/.bun/install/cache/"),
    ("deno", "$XDG_CACHE_HOME/deno/"),
    ("python3", "$PIP_CACHE_DIR/"),
    ("uv", "$UV_CACHE_DIR/"),
    ("go", "$GOMODCACHE/ $GOPATH/pkg/sumdb/ $GOCACHE/"),
    (
        "java",
        "~/.m2/repository/ ~/.m2/wrapper/ $GRADLE_USER_HOME/caches/ $GRADLE_USER_HOME/wrapper/ \
         $GRADLE_USER_HOME/daemon/ $GRADLE_USER_HOME/native/ $GRADLE_USER_HOME/.tmp/",
    ),
    ("ccache", "$XDG_CACHE_HOME/ccache/"),
    ("dotnet", "~/.nuget/packages/"),
];

/// The value of each variable when it is unset.
const VARIABLE_DEFAULTS: [(&str, &str); 14] = [
    ("XDG_CONFIG_HOME", "~/.config"),
    ("XDG_CACHE_HOME", "~/.cache"),
    ("XDG_DATA_HOME", "~/.local/share"),
    ("XDG_STATE_HOME", "~/.local/state"),
    ("CARGO_HOME", "~/.cargo"),
    ("npm_config_cache", "~/.npm"),
    ("PNPM_HOME", "$XDG_DATA_HOME/pnpm"),
    ("PIP_CACHE_DIR", "$XDG_CACHE_HOME/pip"),
    ("UV_CACHE_DIR", "$XDG_CACHE_HOME/uv"),
    ("GOPATH", "~/go"),
    ("GOMODCACHE", "$GOPATH/pkg/mod"),
    ("GOCACHE", "$XDG_CACHE_HOME/go-build"),
    ("GRADLE_USER_HOME", "~/.gradle"),
    ("GIT_CONFIG_GLOBAL", "~/.gitconfig"),
];

/// Expands a `pattern` such as `~/.npmrc` or `$CARGO_HOME/git`. `None` if its variable has no absolute value or default.
pub(crate) fn expand_path(pattern: &str, variables: &Variables) -> Option<PathBuf> {
    let (start, rest) = pattern.split_once('/').unwrap_or((pattern, ""));
    let root = match start.strip_prefix('$').or((start == "~").then_some("HOME")) {
        None => PathBuf::from("/"),
        Some(name) => match variables.get(name).map(PathBuf::from).filter(|path| path.is_absolute()) {
            Some(path) => path,
            None => expand_path(VARIABLE_DEFAULTS.iter().find(|(known, _)| *known == name)?.1, variables)?,
        },
    };
    Some(root.join(rest).components().collect())
}

pub(crate) fn list_credential_paths(variables: &Variables) -> impl Iterator<Item = PathBuf> {
    CREDENTIAL_PATHS.split_whitespace().filter_map(|pattern| expand_path(pattern, variables))
}

/// Whether variable `name` locates credentials, so that a wave that runs without it would not hide them.
pub(crate) fn is_credential_path_variable(name: &str) -> bool {
    CREDENTIAL_PATHS
        .split_whitespace()
        .any(|pattern| pattern.split('/').next().and_then(|it| it.strip_prefix('$')) == Some(name))
}

pub(crate) fn list_device_paths() -> impl Iterator<Item = PathBuf> {
    DEVICE_PATHS.split_whitespace().map(Into::into)
}

/// Returns the cache paths of the installed toolchains, and creates the missing ones, which a confined child cannot do.
pub(crate) fn create_cache_paths(variables: &Variables) -> Vec<PathBuf> {
    let is_installed = |program: &str| which::which_in(program, variables.get("PATH"), "/").is_ok();
    let patterns =
        CACHE_PATHS.iter().filter(|(program, _)| is_installed(program)).flat_map(|(_, paths)| paths.split_whitespace());
    let create_path = |pattern: &str| {
        let path = expand_path(pattern, variables)?;
        let is_directory = pattern.ends_with('/');
        fs::create_dir_all(if is_directory { &path } else { path.parent().unwrap_or(Path::new("/")) }).ok()?;
        (is_directory || fs::File::options().append(true).create(true).open(&path).is_ok()).then_some(path)
    };
    patterns.filter_map(create_path).collect()
}
