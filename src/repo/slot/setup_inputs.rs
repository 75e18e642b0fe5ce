//! Which files of a commit the result of the `setup` command depends on.

use std::sync::Mutex;

use crate::{
    model::{Result, Sha},
    repo::git::{ObjectStore, Repo},
    util::{mutex::lock_mutex, package_json::PackageJson, text::compute_digest},
};

/// The names of files, at any depth, that declare a project's dependencies.
const DEPENDENCY_MANIFESTS: &str = "package.json package-lock.json npm-shrinkwrap.json pnpm-lock.yaml pnpm-workspace.yaml \
    yarn.lock bun.lock bun.lockb .npmrc .yarnrc.yml .nvmrc Cargo.toml Cargo.lock rust-toolchain.toml pyproject.toml uv.lock \
    poetry.lock Pipfile Pipfile.lock setup.py setup.cfg .python-version go.mod go.sum go.work Gemfile Gemfile.lock \
    composer.json composer.lock mix.exs mix.lock pom.xml build.gradle build.gradle.kts Makefile justfile .tool-versions \
    .gitmodules";
const INSTALL_SCRIPT_NAMES: [&str; 4] = ["preinstall", "install", "postinstall", "prepare"];
const HOOK_INSTALLERS: [&str; 4] = ["husky", "lefthook", "simple-git-hooks", "only-allow"];

pub(super) fn list_dependency_manifests() -> Vec<&'static str> {
    DEPENDENCY_MANIFESTS.split_whitespace().collect()
}

/// The last commit, command and digest. One check needs the digest several times, and each walks the whole tree.
#[derive(Debug, Default)]
pub(super) struct SetupDigestCache(Mutex<Option<(Sha, String, String)>>);

impl SetupDigestCache {
    /// A digest that changes whenever running `command` on `commit` could give another result.
    pub fn get_digest(&self, repo: &Repo, commit: &Sha, command: &str) -> Result<String> {
        let mut cached = lock_mutex(&self.0);
        if let Some((.., digest)) = cached.as_ref().filter(|cached| cached.0 == *commit && cached.1 == command) {
            return Ok(digest.clone());
        }
        let digest = compute_input_digest(&repo.open_objects()?, commit, command)?;
        *cached = Some((commit.clone(), command.to_owned(), digest.clone()));
        Ok(digest)
    }
}

fn compute_input_digest(objects: &ObjectStore, commit: &Sha, command: &str) -> Result<String> {
    let manifests = list_dependency_manifests();
    let mut files = objects.find_entries(commit, |name, is_submodule| {
        is_submodule
            || manifests.contains(&name)
            || [".lock", ".patch", ".prisma"].iter().any(|suffix| name.ends_with(suffix))
            || (name.starts_with("requirements") && name.ends_with(".txt"))
    })?;
    // Files that `command` names, such as a script.
    let words = command.split(|c: char| c.is_whitespace() || ";&|<>()'\"=".contains(c));
    let paths = words.map(|word| word.trim_start_matches("./"));
    files.extend(paths.filter_map(|path| Some((path.to_owned(), objects.find_blob_entry(commit, path)?.id))));
    Ok(compute_digest(files.iter().flat_map(|(path, id)| [path.as_str(), id]).chain([command])))
}

/// Whether installing the packages runs a script of the project, which can generate code from any file.
pub(super) fn has_install_script(objects: &ObjectStore, commit: &Sha) -> Result<bool> {
    let only_installs_hooks =
        |script: &str| !script.contains(['&', ';']) && HOOK_INSTALLERS.iter().any(|program| script.contains(program));
    let has_script = |(path, _): &(String, Sha)| {
        let manifest = PackageJson::from_bytes(objects.read_file(commit, path).unwrap_or_default());
        !INSTALL_SCRIPT_NAMES.iter().filter_map(|name| manifest.get_script(name)).all(only_installs_hooks)
    };
    Ok(objects.find_entries(commit, |name, _| name == "package.json")?.iter().any(has_script))
}
