//! `ships.toml`: the user's named repositories, and their tmux layouts.
//!
//! The file contains commands, so it is read only from the user's configuration directory.

use std::path::{Path, PathBuf};

use etcetera::BaseStrategy;
use toml_edit::{Array, DocumentMut};

use super::{
    directories::find_user_directories,
    name_validation::{parse_plain_name, parse_wave_name},
    toml_document::{TomlField, TomlFile},
    toml_editing::{remove_key, set_value},
};
use crate::{
    model::{Error, ErrorKind, Result},
    util::text::{find_closest_match, format_truncated_list},
};

/// The pane that shows `gbfleet status --watch`.
pub const DASHBOARD_PANE: &str = "{dashboard}";
const ADD_SHIP_HINT: &str = "`gbfleet ship add NAME DIR` adds one";
const DEFAULT_WAVE_NAME: &str = "wave";
const LAYOUTS: [&str; 5] = ["tiled", "even-horizontal", "even-vertical", "main-horizontal", "main-vertical"];
/// The initial content of a new file, and the default windows.
const TEMPLATE: &str = r#"# The tmux windows of `gbfleet ship open`. A ship's own [[ships.NAME.windows]] take their place.
# A pane is a command, "{dashboard}", or "" for a shell. A ship's `run` commands get one more window.
[[windows]]
name = "dashboard"
panes = ["{dashboard}"]

[[windows]]
name = "shell"
panes = [""]
"#;

#[derive(Clone, Debug)]
pub struct Ship {
    pub name: String,
    /// The root of its checkout.
    pub path: PathBuf,
    /// Relative to `path`.
    pub backlog: Option<PathBuf>,
    pub wave: String,
    /// Long-running commands, such as a dev server.
    pub run: Vec<String>,
    windows: Vec<TmuxWindow>,
}

#[derive(Clone, Debug)]
pub struct TmuxWindow {
    pub name: String,
    pub layout: String,
    pub panes: Vec<String>,
}

#[derive(Debug)]
pub struct ShipsFile {
    path: PathBuf,
    home: PathBuf,
    ships: Vec<Ship>,
    windows: Vec<TmuxWindow>,
}

impl Ship {
    pub fn new(name: String, path: PathBuf) -> Self {
        Self { name, path, backlog: None, wave: DEFAULT_WAVE_NAME.into(), run: Vec::new(), windows: Vec::new() }
    }

    pub fn has_root(&self, root: &Path) -> bool {
        self.path == root || self.path.canonicalize().is_ok_and(|path| path == root)
    }
}

impl ShipsFile {
    /// A missing file has no ships.
    pub fn load_file() -> Result<Self> {
        let user = find_user_directories()?;
        let path = user.config_dir().join("gbfleet/ships.toml");
        let file = TomlFile::read_file(&path)?.map_or_else(|| TomlFile::parse_text(&path, TEMPLATE), Ok)?;
        Self::parse_file(&file, user.home_dir())
    }

    fn parse_file(file: &TomlFile, home: &Path) -> Result<Self> {
        let mut parsed =
            Self { path: file.path().into(), home: home.to_owned(), ships: Vec::new(), windows: Vec::new() };
        for field in file.get_root().list_fields()? {
            match field.name() {
                "windows" => parsed.windows = parse_windows(&field)?,
                "ships" => field.list_fields()?.iter().try_for_each(|ship| parsed.parse_ship(ship))?,
                _ => return Err(field.build_unknown_key_error("ships windows")),
            }
        }
        if parsed.windows.is_empty() {
            parsed.windows = Self::parse_file(&TomlFile::parse_text(file.path(), TEMPLATE)?, home)?.windows;
        }
        Ok(parsed)
    }

    fn parse_ship(&mut self, table: &TomlField<'_>) -> Result<()> {
        let name =
            parse_plain_name(table.name()).map_err(|rule| table.build_error(format!("invalid ship name: {rule}")))?;
        let mut ship = Ship::new(name, PathBuf::new());
        for field in table.list_fields()? {
            match field.name() {
                "path" => {
                    let path = field.parse_string()?;
                    ship.path = path.strip_prefix("~/").map_or_else(|| (&path).into(), |rest| self.home.join(rest));
                    ship.path
                        .is_absolute()
                        .ok_or_else(|| field.build_value_error("a path that starts with / or ~/"))?;
                }
                "backlog" => ship.backlog = Some(field.parse_string()?.into()),
                "wave" => {
                    ship.wave = parse_wave_name(&field.parse_string()?)
                        .map_err(|_| field.build_value_error("a name that --wave accepts"))?
                }
                "run" => ship.run = field.parse_string_list()?,
                "windows" => ship.windows = parse_windows(&field)?,
                _ => return Err(field.build_unknown_key_error("path backlog wave run windows")),
            }
        }
        if !ship.path.is_absolute() {
            let error = table.build_error(format!("ship {} has no `path`", ship.name));
            return Err(error.with_hint("Add path = \"~/its/checkout\""));
        }
        self.ships.push(ship);
        Ok(())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn ships(&self) -> &[Ship] {
        &self.ships
    }

    pub fn find_ship(&self, name: &str) -> Result<&Ship> {
        self.ships.iter().find(|ship| ship.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names = Vec::from_iter(self.ships.iter().map(|ship| &*ship.name));
            let suggestion = match find_closest_match(name, names.iter().copied()) {
                Some(closest) => format!("Did you mean {closest}? "),
                None if names.is_empty() => String::new(),
                None => format!("The ships are {}. ", format_truncated_list(&names)),
            };
            Error::config(format_args!("unknown ship {name}"), format_args!("{suggestion}{ADD_SHIP_HINT}"))
        })
    }

    /// Rejects an empty list, for which `--all` would do nothing.
    pub fn require_ships(&self) -> Result<&[Ship]> {
        (!self.ships.is_empty())
            .then_some(&self.ships[..])
            .ok_or(Error::config("no ships are configured", ADD_SHIP_HINT))
    }

    pub fn list_windows(&self, ship: &Ship) -> Vec<TmuxWindow> {
        let run_window = TmuxWindow { name: "run".into(), layout: LAYOUTS[0].into(), panes: ship.run.clone() };
        let template = if ship.windows.is_empty() { &self.windows } else { &ship.windows };
        template.iter().cloned().chain((!ship.run.is_empty()).then_some(run_window)).collect()
    }

    pub fn add_ship(&self, ship: &Ship) -> Result<()> {
        let to_text = |path: &Path| {
            let message = format_args!("path {} is not valid UTF-8", path.display());
            path.to_str().map(str::to_owned).ok_or(Error::from_message(ErrorKind::Config, message))
        };
        self.rewrite_file(|current, document| {
            let conflicts = |other: &&Ship| {
                other.name == ship.name
                    || (other.has_root(&ship.path) && (other.backlog == ship.backlog || other.wave == ship.wave))
            };
            if let Some(Ship { name, path, .. }) = current.ships.iter().find(conflicts) {
                let hint = format_args!("Choose another name or checkout, or run `gbfleet ship remove {name}`");
                return Err(Error::config(format_args!("ship {name} already exists at {}", path.display()), hint));
            }
            let table = ["ships", &ship.name];
            set_value(document, &table, "path", to_text(&ship.path)?);
            if let Some(backlog) = &ship.backlog {
                set_value(document, &table, "backlog", to_text(backlog)?);
            }
            if ship.wave != DEFAULT_WAVE_NAME {
                set_value(document, &table, "wave", &ship.wave);
            }
            if !ship.run.is_empty() {
                set_value(document, &table, "run", Array::from_iter(&ship.run));
            }
            Ok(())
        })
    }

    pub fn remove_ship(&self, name: &str) -> Result<()> {
        self.find_ship(name)?;
        self.rewrite_file(|current, document| {
            current.find_ship(name).map(|ship| _ = remove_key(document, &["ships"], &ship.name))
        })
    }

    /// `edit` receives the ships as they are while the lock is held.
    fn rewrite_file(&self, edit: impl FnOnce(&Self, &mut DocumentMut) -> Result<()>) -> Result<()> {
        let edit_document = |document: Option<DocumentMut>| {
            let mut document = document.map_or_else(|| TEMPLATE.parse().map_err(Error::internal), Ok)?;
            edit(&Self::load_file()?, &mut document).map(|()| document)
        };
        TomlFile::rewrite_file(&self.path, edit_document, |file| Self::parse_file(file, &self.home).map(drop))
    }
}

fn parse_windows(list: &TomlField<'_>) -> Result<Vec<TmuxWindow>> {
    let parse_window = |fields: Vec<TomlField<'_>>| {
        let mut window = TmuxWindow { name: String::new(), layout: LAYOUTS[0].into(), panes: Vec::new() };
        for field in &fields {
            match field.name() {
                "name" => window.name = field.parse_string()?,
                "panes" => window.panes = field.parse_string_list()?,
                "layout" if LAYOUTS.contains(&&*field.parse_string()?) => window.layout = field.parse_string()?,
                "layout" => return Err(field.build_value_error(&format!("one of {}", LAYOUTS.join(", ")))),
                _ => return Err(field.build_unknown_key_error("name panes layout")),
            }
        }
        if window.name.is_empty() || window.panes.is_empty() {
            let error = fields.first().unwrap_or(list).build_error("window requires `name` and `panes`");
            return Err(error.with_hint("For example, write name = \"shell\" and panes = [\"\"]"));
        }
        Ok(window)
    };
    list.list_rows()?.into_iter().map(parse_window).collect()
}
