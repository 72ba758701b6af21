//! Parses durations in the syntax of Go's `time.ParseDuration`, including its limit of `i64::MAX`
//! nanoseconds.

use std::time::Duration;

/// Reads `300ms`, `1.5h` or `2h45m`. A negative time is zero: etcd takes both to mean "off".
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    match total_nanos(unsigned) {
        Some(_) if text.starts_with('-') => Ok(Duration::ZERO),
        Some(nanos) => Ok(Duration::from_nanos(nanos)),
        None => Err("expected a time with its unit, such as 500ms, 10s, 5m or 1h30m".into()),
    }
}

fn total_nanos(mut rest: &str) -> Option<u64> {
    if rest == "0" {
        return Some(0);
    }
    let in_number = |c: char| c.is_ascii_digit() || c == '.';
    let mut total = 0u64;
    loop {
        let (number, after) = rest.split_at(rest.find(|c| !in_number(c))?);
        let (unit, after) = after.split_at(after.find(in_number).unwrap_or(after.len()));
        total = total.checked_add(scale(number, unit_nanos(unit)?)?)?;
        if after.is_empty() {
            return i64::try_from(total).is_ok().then_some(total);
        }
        rest = after;
    }
}

fn unit_nanos(unit: &str) -> Option<u128> {
    Some(match unit {
        "ns" => 1,
        "us" | "\u{b5}s" | "\u{3bc}s" => 1_000,
        "ms" => 1_000_000,
        "s" => 1_000_000_000,
        "m" => 60_000_000_000,
        "h" => 3_600_000_000_000,
        _ => return None,
    })
}

/// Multiplies a decimal number by a unit, without the rounding errors of floating point.
fn scale(number: &str, unit_nanos: u128) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let fraction = &fraction[..fraction.len().min(18)];
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    (digits.checked_mul(unit_nanos)? / 10u128.pow(fraction.len() as u32)).try_into().ok()
}
