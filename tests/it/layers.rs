//! The import rules of `docs/architecture.md`, checked against the source text.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use petgraph::{algo::tarjan_scc, graph::DiGraph};
use regex::Regex;

/// A module imports only modules of earlier layers.
const LAYERS: &[&[&str]] = &[
    &["util"],
    &["model"],
    &["wave", "config", "backlog", "vendor", "forge", "ledger", "sandbox", "prompt", "view"],
    &["child", "source"],
    &["fleet", "repo"],
    &["cluster"],
    &["query", "control", "gc"],
    &["driver"],
    &["startup"],
    &["ships"],
    &["mcp", "agent"],
    &["cli"],
];

/// Text that would make the core depend on I/O, the clock or hash order.
const IMPURE_NAMES: &str =
    r"\b(std::(fs|io|env|process|thread|net)|tokio|getrandom|Instant|SystemTime|Timestamp::now|HashMap|HashSet)\b";

type ModulePath = Vec<String>;

struct SourceTree {
    /// Each module's code, without comments and unit tests.
    code: BTreeMap<ModulePath, String>,
    /// Each module's `use` paths, made absolute, with whether the path is re-exported.
    imports: BTreeMap<ModulePath, Vec<(ModulePath, bool)>>,
}

impl SourceTree {
    fn load_sources() -> Self {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
        let ignored_text = Regex::new(r"(?m)^\s*//.*|(?s)#\[cfg\(test\)\]\nmod \w+ \{.*").unwrap();
        let mut tree = Self { code: BTreeMap::new(), imports: BTreeMap::new() };
        for entry in walkdir::WalkDir::new(&root) {
            let file = entry.unwrap().into_path();
            let Some(name) = file.strip_prefix(&root).unwrap().to_str().unwrap().strip_suffix(".rs") else { continue };
            let module: ModulePath = name.split('/').filter(|part| *part != "mod").map(Into::into).collect();
            if !["lib", "main", "bin"].contains(&&*module[0]) && !name.ends_with("/tests") {
                let text = std::fs::read_to_string(&file).unwrap();
                tree.code.insert(module, ignored_text.replace_all(&text, "").into());
            }
        }
        let path_pattern = Regex::new(r"(?m)^\s*(pub\S* )?use ([^;]+);|\b([a-z_]+(?:::\w+)+)").unwrap();
        for (module, code) in &tree.code {
            let imports = path_pattern.captures_iter(code).flat_map(|groups| {
                let is_reexport = groups.get(1).is_some();
                let paths = expand_use_tree(groups.get(2).or(groups.get(3)).unwrap().as_str());
                paths.into_iter().map(move |path| (path, is_reexport))
            });
            let imports =
                imports.filter_map(|(path, is_reexport)| Some((tree.make_absolute(module, &path)?, is_reexport)));
            tree.imports.insert(module.clone(), imports.collect());
        }
        tree
    }

    /// Returns `None` for a path into another crate.
    fn make_absolute(&self, module: &[String], path: &str) -> Option<ModulePath> {
        let mut absolute = module.to_vec();
        for (index, segment) in path.split("::").enumerate() {
            match segment {
                "crate" => absolute.clear(),
                "super" => _ = absolute.pop(),
                "self" => {}
                _ => absolute.push(segment.into()),
            }
            if index == 0 && !absolute.is_empty() && !self.code.contains_key(&absolute) {
                return None;
            }
        }
        Some(absolute)
    }

    /// The module that defines the item at `path`, following re-exports.
    fn find_definition(&self, path: &[String]) -> ModulePath {
        let length = (1..=path.len()).rfind(|&length| self.code.contains_key(&path[..length])).unwrap_or(1);
        let (module, name) = (&path[..length], path.get(length));
        // Only a `mod.rs` passes names on. In another file, `super::Name` can be an inline module's own import.
        let has_children = self.code.keys().any(|other| other.len() > length && other.starts_with(module));
        let mut imports = self.imports.get(module).filter(|_| has_children).into_iter().flatten();
        match imports.find(|(import, _)| name.is_some() && import.last() == name && import != &path[..=length]) {
            Some((import, _)) => self.find_definition(import),
            None => module.to_vec(),
        }
    }

    /// Each module with a module that it depends on. A re-export alone is not a dependency.
    fn list_dependencies(&self) -> BTreeSet<(&ModulePath, ModulePath)> {
        let mut dependencies = BTreeSet::new();
        for (module, imports) in &self.imports {
            let words = Vec::from_iter(self.code[module].split(|c: char| !c.is_alphanumeric() && c != '_'));
            let is_used = |path: &ModulePath| {
                words.iter().filter(|word| path.last().is_some_and(|name| name == *word)).count() > 1
            };
            let used = imports.iter().filter(|(path, is_reexport)| !path.is_empty() && (!is_reexport || is_used(path)));
            dependencies.extend(used.map(|(path, _)| (module, self.find_definition(path))));
        }
        dependencies
    }
}

/// Expands `a::{b, c::{d as e}}` to `a::b` and `a::c::d`.
fn expand_use_tree(tree: &str) -> Vec<String> {
    let (mut prefixes, mut paths) = (Vec::new(), Vec::new());
    for token in tree.split_inclusive(['{', '}', ',']) {
        let segment = token.trim_end_matches(['{', '}', ',']).split_whitespace().next().unwrap_or_default();
        if token.ends_with('{') {
            prefixes.push(segment);
        } else if !segment.is_empty() {
            paths.push(prefixes.concat() + segment);
        }
        if token.ends_with('}') {
            prefixes.pop();
        }
    }
    paths
}

fn find_layer(module: &str) -> usize {
    let layer = LAYERS.iter().position(|modules| modules.contains(&module));
    layer.unwrap_or_else(|| panic!("add {module} to LAYERS and to docs/architecture.md"))
}

#[test]
fn nested_use_tree_expands_to_paths() {
    assert_eq!(expand_use_tree("a::{b, c::{self, d as e},\n f}"), ["a::b", "a::c::self", "a::c::d", "a::f"]);
}

#[test]
fn modules_import_only_earlier_layers() {
    let tree = SourceTree::load_sources();
    let dependencies = tree.list_dependencies();
    assert!(dependencies.iter().any(|(from, to)| from[0] == "driver" && to[0] == "wave"));
    let violations =
        dependencies.iter().filter(|(from, to)| from[0] != to[0] && find_layer(&to[0]) >= find_layer(&from[0]));
    let violations = Vec::from_iter(violations.map(|(from, to)| format!("{} -> {}", from.join("::"), to.join("::"))));
    assert!(violations.is_empty(), "{violations:#?}");
}

/// The nodes are the files and subdirectories of one directory, including its `mod.rs`.
#[test]
fn no_directory_has_an_import_cycle() {
    let tree = SourceTree::load_sources();
    let (mut graph, mut nodes) = (DiGraph::<String, ()>::new(), BTreeMap::new());
    for (from, to) in tree.list_dependencies().into_iter().filter(|(from, to)| *from != to) {
        let depth = from.iter().zip(&to).take_while(|(left, right)| left == right).count();
        let [from, to] = [from, &to].map(|module| {
            let name = format!("{}/{}", module[..depth].join("/"), module.get(depth).map_or("mod", String::as_str));
            *nodes.entry(name.clone()).or_insert_with(|| graph.add_node(name))
        });
        graph.update_edge(from, to, ());
    }
    let cycles = tarjan_scc(&graph).into_iter().filter(|component| component.len() > 1);
    let cycles = Vec::from_iter(cycles.map(|cycle| Vec::from_iter(cycle.iter().map(|&node| &*graph[node])).join(" ")));
    assert!(cycles.is_empty(), "{cycles:#?}");
}

#[test]
fn core_uses_no_io_clock_or_hash_order() {
    let (tree, pattern) = (SourceTree::load_sources(), Regex::new(IMPURE_NAMES).unwrap());
    let use_pattern = Regex::new(r"use (std::[^;]+);").unwrap();
    for (module, code) in tree.code.iter().filter(|(module, _)| module[0] == "wave") {
        let imports = use_pattern.captures_iter(code).flat_map(|groups| expand_use_tree(&groups[1]));
        let text = Vec::from_iter(imports).join(" ") + " " + code;
        assert_eq!(pattern.find(&text).map(|found| found.as_str()), None, "{}", module.join("::"));
    }
    for (from, to) in tree.list_dependencies().iter().filter(|(from, to)| from[0] == "wave" && to[0] == "util") {
        assert!(["text", "error"].contains(&&*to[1]), "{} imports {}", from.join("::"), to.join("::"));
    }
}
