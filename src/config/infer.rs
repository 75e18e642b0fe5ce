//! Infers setup and verify commands from a project's manifests and lock files.

use crate::util::package_json::PackageJson;

/// The files of the commit that children start from.
pub trait ProjectFiles {
    fn read_file(&self, path: &str) -> Option<String>;

    /// The entry names in `directory`. `""` is the repository root.
    fn list_directory(&self, directory: &str) -> Vec<String>;

    fn has_entry(&self, name: &str) -> bool {
        self.list_directory("").iter().any(|other| other == name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct InferredCommands {
    pub setup: Option<String>,
    pub verify: Option<String>,
}

type EcosystemDetector = fn(&dyn ProjectFiles) -> Option<InferredCommands>;

const ECOSYSTEMS: [EcosystemDetector; 4] =
    [infer_cargo_commands, infer_node_commands, infer_python_commands, infer_go_commands];

/// Joins the commands of every detected ecosystem with `&&`.
pub fn infer_commands(files: &dyn ProjectFiles) -> InferredCommands {
    let detected: Vec<InferredCommands> = ECOSYSTEMS.iter().filter_map(|detect| detect(files)).collect();
    let join_commands = |select: fn(&InferredCommands) -> Option<&str>| {
        Some(detected.iter().filter_map(select).collect::<Vec<_>>().join(" && ")).filter(|command| !command.is_empty())
    };
    InferredCommands {
        setup: join_commands(|commands| commands.setup.as_deref()),
        verify: join_commands(|commands| commands.verify.as_deref()).or_else(|| infer_make_command(files)),
    }
}

fn build_commands(setup: Option<&str>, verify: Option<&str>) -> Option<InferredCommands> {
    Some(InferredCommands { setup: setup.map(Into::into), verify: verify.map(Into::into) })
}

fn infer_cargo_commands(files: &dyn ProjectFiles) -> Option<InferredCommands> {
    let is_workspace = files.read_file("Cargo.toml")?.lines().any(|line| line.trim_start().starts_with("[workspace"));
    // Otherwise the first build would write Cargo.lock, which would count as the agent's change.
    let setup = (!files.has_entry("Cargo.lock")).then_some("cargo generate-lockfile");
    build_commands(setup, Some(if is_workspace { "cargo test --workspace" } else { "cargo test" }))
}

fn infer_node_commands(files: &dyn ProjectFiles) -> Option<InferredCommands> {
    let manifest = PackageJson::from_bytes(files.read_file("package.json")?);
    let package_manager = manifest.get_package_manager().unwrap_or_default();
    let lock_files = [
        ("pnpm", "pnpm-lock.yaml"),
        ("yarn", "yarn.lock"),
        ("npm", "package-lock.json"),
        ("npm", "npm-shrinkwrap.json"),
    ];
    let is_declared = |(manager, _): &(&str, &str)| package_manager.split('@').next() == Some(manager);
    let lock_file = lock_files
        .iter()
        .filter(|lock| package_manager.is_empty() || is_declared(lock))
        .find(|(_, lock)| files.has_entry(lock));
    let manager =
        lock_file.or_else(|| lock_files.iter().find(|lock| is_declared(lock))).map_or("npm", |(manager, _)| manager);
    let is_modern_yarn = files.has_entry(".yarnrc.yml")
        || (package_manager.starts_with("yarn@") && !package_manager.starts_with("yarn@1."));
    let setup = match (manager, lock_file.is_some()) {
        ("npm", true) => "npm ci".to_owned(),
        ("npm", false) => "npm install --no-package-lock".to_owned(),
        ("yarn", true) if is_modern_yarn => "yarn install --immutable".to_owned(),
        (_, true) => format!("{manager} install --frozen-lockfile"),
        (_, false) => format!("{manager} install"),
    };
    // `npm init` writes a test script that always fails.
    let has_tests = manifest
        .get_script("test")
        .is_some_and(|script| !script.trim().is_empty() && !script.contains("no test specified"));
    build_commands(Some(&setup), has_tests.then(|| format!("{manager} test")).as_deref())
}

fn infer_python_commands(files: &dyn ProjectFiles) -> Option<InferredCommands> {
    let mentions = |name: &str, word: &str| files.read_file(name).is_some_and(|text| text.contains(word));
    let declares_pytest = ["pyproject.toml", "setup.cfg", "tox.ini", "requirements-dev.txt", "requirements.txt"]
        .iter()
        .any(|name| mentions(name, "pytest"));
    let is_test = |name: &String| {
        (name.starts_with("test_") && name.ends_with(".py")) || name.ends_with("_test.py") || name == "conftest.py"
    };
    let has_tests = declares_pytest
        || files.has_entry("pytest.ini")
        || ["", "tests", "test"].iter().any(|directory| files.list_directory(directory).iter().any(is_test));
    if files.has_entry("uv.lock") {
        let manifest: toml::Table =
            files.read_file("pyproject.toml").and_then(|text| text.parse().ok()).unwrap_or_default();
        let find_pytest_list = |flag: &str, lists: Option<&toml::Value>| {
            let (name, _) =
                lists?.as_table()?.iter().find(|(_, requirements)| requirements.to_string().contains("pytest"))?;
            Some(format!(" {flag} {}", shlex::try_quote(name).ok()?))
        };
        let extras = manifest.get("project").and_then(|project| project.get("optional-dependencies"));
        let flag = find_pytest_list("--group", manifest.get("dependency-groups"))
            .or_else(|| find_pytest_list("--extra", extras));
        let with_flag = if mentions("uv.lock", "name = \"pytest\"") { "" } else { " --with pytest" };
        let verify = format!("uv run --no-sync{with_flag} python -m pytest");
        let setup = format!("uv sync --locked{}", flag.unwrap_or_default());
        return build_commands(Some(&setup), has_tests.then_some(&verify));
    }
    // The package may not be installed. `$PYTHONPATH` is kept for the hook that redirects editable installs.
    let verify =
        if files.has_entry("src") { "PYTHONPATH=src:$PYTHONPATH python3 -m pytest" } else { "python3 -m pytest" };
    build_commands(None, has_tests.then_some(verify))
}

fn infer_go_commands(files: &dyn ProjectFiles) -> Option<InferredCommands> {
    build_commands(None, files.has_entry("go.mod").then_some("go test ./..."))
}

fn infer_make_command(files: &dyn ProjectFiles) -> Option<String> {
    let makefile = ["GNUmakefile", "makefile", "Makefile"].iter().find_map(|name| files.read_file(name))?;
    let rules =
        || makefile.lines().filter(|line| !line.starts_with(['\t', '#'])).filter_map(|line| line.split_once(':'));
    let has_target = |target: &&str| {
        rules().any(|(targets, rest)| {
            !rest.starts_with('=') && !targets.contains('=') && targets.split_whitespace().any(|name| name == *target)
        })
    };
    ["test", "check"].into_iter().find(has_target).map(|target| format!("make {target}"))
}
