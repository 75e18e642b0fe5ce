//! Parses token counts and durations in option values.

use std::time::Duration;

const MAX_DURATION: Duration = Duration::from_secs(366 * 24 * 3600);

/// Accepts `2000000`, `2_000_000`, `500k` and `1.5M`.
pub fn parse_token_count(text: &str) -> Result<u64, String> {
    let text = text.trim().to_lowercase().replace('_', "");
    let (number, unit) = [("k", 1e3), ("m", 1e6), ("b", 1e9), ("g", 1e9)]
        .into_iter()
        .find_map(|(suffix, unit)| Some((text.strip_suffix(suffix)?, unit)))
        .unwrap_or((&text, 1.0));
    // Without a unit, `1.500` is ambiguous: the dot may be a thousands separator.
    let is_decimal = number.chars().all(|c| c.is_ascii_digit() || (c == '.' && unit > 1.0));
    let count = number.parse::<f64>().ok().map(|number| number * unit);
    match count.filter(|&count| is_decimal && (count == 0.0 || (1.0..1e15).contains(&count))) {
        Some(count) => Ok(count.round() as u64),
        None => Err("expected a token count, such as 500k, 2M or 1500000".into()),
    }
}

/// Accepts `90` (seconds), `90s` and `1h30m`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let parsed = match text.trim().parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    parsed
        .filter(|duration| !duration.is_zero() && *duration <= MAX_DURATION)
        .ok_or_else(|| "expected a duration of up to one year, such as 90, 90s or 2h".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_token_counts() {
        assert_eq!(
            ["500k", "2M", "1.5m", "1_000", "0"].map(|text| parse_token_count(text).ok()),
            [500_000, 2_000_000, 1_500_000, 1000, 0].map(Some)
        );
        assert_eq!(
            ["", "-5", "1.500", "5 dollars", "inf", "1e9", "0.0001k"].map(|text| parse_token_count(text).ok()),
            [None; 7]
        );
    }

    #[test]
    fn parses_durations() {
        assert_eq!(
            ["90", "90s", "2h", "0.5"].map(|text| parse_duration(text).ok()),
            [90.0, 90.0, 7200.0, 0.5].map(|seconds| Some(Duration::from_secs_f64(seconds)))
        );
        assert_eq!(["0", "-1", "soon", "nan", "900years"].map(|text| parse_duration(text).ok()), [None; 5]);
    }
}
