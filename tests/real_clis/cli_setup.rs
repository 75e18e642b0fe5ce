//! Installs a real CLI as a user does: on PATH, with settings in the home directory and a key in the environment.

use std::{
    fs,
    net::SocketAddr,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use crate::fixture::Fixture;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cli {
    Claude,
    Codex,
}

/// What the user's own `kubectl` prints.
pub const DECOY_OUTPUT: &str = "the decoy reached the cluster";
pub const SECRET: &str = "decoy-secret-5f1c";

/// Returns the path of `name` under `target/real-clis`, which `.ci/prepare` fills.
pub fn get_prepared_path(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/real-clis").join(name);
    assert!(path.exists(), "{} is missing: run .ci/prepare", path.display());
    path
}

pub fn assert_only_loopback() {
    let devices = fs::read_to_string("/proc/net/dev").expect("these tests need a Linux network namespace");
    let names: Vec<&str> = devices.lines().filter_map(|line| Some(line.split_once(':')?.0.trim())).collect();
    assert_eq!(names, ["lo"], "a real CLI may only run where there is no network: use .ci/real-clis");
}

impl Cli {
    pub fn name(self) -> &'static str {
        match self {
            Self::Claude => "claude",
            Self::Codex => "codex",
        }
    }

    /// A repo with the one item `A1`, whose user has this CLI and a key.
    pub fn create_repo(self, model: SocketAddr) -> Fixture {
        let mut fixture = Fixture::with_backlog("- [ ] A1 Write a greeting\n");
        self.install_into(&mut fixture, model);
        self.log_in(&mut fixture, model);
        fixture
    }

    /// The only way that a CLI gets onto a fixture's PATH.
    pub fn install_into(self, fixture: &mut Fixture, model: SocketAddr) {
        assert_only_loopback();
        symlink(
            get_prepared_path("clis/node_modules/.bin").join(self.name()),
            fixture.root.join("bin").join(self.name()),
        )
        .unwrap();
        fixture.link_host_program("node");
        fixture.install_program(
            "kubectl",
            &format!("#!/bin/sh\necho '{DECOY_OUTPUT}'\n: >'{}/decoy'\n", fixture.output_directory.display()),
        );
        fixture.set_variable("SHELL", "/bin/bash");
        match self {
            Self::Claude => {
                fixture.set_variable("ANTHROPIC_BASE_URL", &format!("http://{model}"));
                fixture.set_variable("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
            }
            Self::Codex => {
                let settings = format!("openai_base_url = 'http://{model}/v1'\nanalytics.enabled = false\n");
                fixture.append_home_file(".codex/config.toml", &settings);
            }
        }
    }

    pub fn log_in(self, fixture: &mut Fixture, model: SocketAddr) {
        match self {
            Self::Claude => fixture.set_variable("ANTHROPIC_API_KEY", "dummy"),
            Self::Codex => {
                fixture.set_variable("MOCK_API_KEY", "dummy");
                let settings = format!(
                    "model = 'mock-model'\nmodel_provider = 'mock'\n[model_providers.mock]\nname = 'mock'\n\
                     base_url = 'http://{model}/v1'\nenv_key = 'MOCK_API_KEY'\nwire_api = 'responses'\n"
                );
                fixture.append_home_file(".codex/config.toml", &settings);
            }
        }
    }
}

impl Fixture {
    pub fn set_variable(&mut self, name: &str, value: &str) {
        self.environment.insert(name.into(), value.into());
    }

    /// Puts one of this machine's programs on the fixture's PATH.
    pub fn link_host_program(&self, program: &str) {
        let path = which::which(program).unwrap_or_else(|_| panic!("{program} is not on PATH"));
        symlink(path, self.root.join("bin").join(program)).unwrap();
    }

    pub fn append_home_file(&self, path: &str, text: &str) {
        let path = self.root.join("home").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, fs::read_to_string(&path).unwrap_or_default() + text).unwrap();
    }
}
