//! Parses `matrix.toml`, which assigns harnesses and models to tiers.

use std::path::Path;

use super::toml_document::{TomlField, TomlFile};
use crate::model::{CostClass, Error, ErrorKind, MatrixRow, Result, Tier, VerificationStatus};

const BUILT_IN_MATRIX: &str = include_str!("../../matrix.toml");
const ROW_KEYS: &str = "harness tier status model vendor lane order cost_class local evidence";
/// Keys that the Python implementation's files also have.
const IGNORED_KEYS: [&str; 3] = ["role", "price_per_mtoken_in", "price_per_mtoken_out"];

/// The rows of the file at `path`, or else of the built-in matrix.
pub fn load_matrix(path: Option<&Path>) -> Result<Vec<MatrixRow>> {
    let build_error =
        |path: &Path| Error::from_message(ErrorKind::Config, format_args!("--matrix {}: no such file", path.display()));
    let file = match path {
        Some(path) => TomlFile::read_file(path)?.ok_or_else(|| build_error(path))?,
        None => TomlFile::parse_text(Path::new("matrix.toml"), BUILT_IN_MATRIX)?,
    };
    let root = file.get_root();
    let rows = root.list_fields()?.into_iter().find(|field| field.name() == "rows");
    let hint = "Write a [[rows]] table for each harness and model";
    let rows = rows.ok_or_else(|| root.build_error("matrix has no rows").with_hint(hint))?;
    rows.list_rows()?.iter().map(|fields| parse_row(fields.first().unwrap_or(&rows), fields)).collect()
}

fn parse_row(first_field: &TomlField<'_>, fields: &[TomlField<'_>]) -> Result<MatrixRow> {
    let mut row = MatrixRow {
        harness: String::new(),
        model: None,
        vendor: None,
        tier: Tier::Cheap,
        lane: None,
        status: VerificationStatus::Unverified,
        order: 99,
        cost_class: CostClass::Frontier,
        is_local: false,
    };
    let mut has_evidence = false;
    for field in fields {
        let parse_optional = || field.parse_string().map(|text| Some(text).filter(|text| !text.is_empty()));
        match field.name() {
            "harness" => row.harness = field.parse_string()?.to_lowercase(),
            "model" => row.model = parse_optional()?,
            "vendor" => row.vendor = parse_optional()?,
            "tier" => row.tier = field.parse_enum("cheap or frontier")?,
            "status" => row.status = field.parse_enum("verified, unverified, failed or unregistered")?,
            "lane" => match &*field.parse_string()?.to_lowercase() {
                "any" => {}
                lane @ ("frontend" | "backend" | "mixed") => row.lane = Some(lane.into()),
                _ => return Err(field.build_value_error("frontend, backend, mixed or any")),
            },
            "order" => row.order = field.parse_integer(0)?,
            "cost_class" => row.cost_class = field.parse_enum("local, cheap or frontier")?,
            "local" => row.is_local = field.parse_bool()?,
            "evidence" => has_evidence = !field.list_rows()?.is_empty(),
            name if IGNORED_KEYS.contains(&name) => {}
            _ => return Err(field.build_unknown_key_error(ROW_KEYS)),
        }
    }
    if let Some(key) = ["harness", "tier", "status"].iter().find(|key| fields.iter().all(|field| field.name() != **key))
    {
        return Err(first_field.build_error(format!("row has no `{key}`")));
    }
    if matches!(row.status, VerificationStatus::Verified | VerificationStatus::Failed) && !has_evidence {
        let hint = "Add evidence = [{ item = \"…\", date = \"…\", outcome = \"…\" }], or set status = \"unverified\"";
        return Err(first_field.build_error("a verified or failed row requires evidence").with_hint(hint));
    }
    Ok(row)
}
