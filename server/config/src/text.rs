//! Small functions on text that several parsers share: lists, booleans, and suggestions for misspelt names.

/// The items of a comma-separated list, trimmed, without the empty ones.
pub(crate) fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

pub(crate) fn go_bool(text: &str) -> Result<bool, String> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Ok(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Ok(false),
        _ => Err("expected true or false".into()),
    }
}

/// A suffix for the message about an unknown name. It suggests the most similar known name, and is empty if
/// none is similar.
pub(crate) fn did_you_mean(unknown: &str, known: impl IntoIterator<Item = String>) -> String {
    let letters = |name: &str| -> String {
        name.chars().filter(char::is_ascii_alphanumeric).take(100).collect::<String>().to_ascii_lowercase()
    };
    let unknown = letters(unknown);
    let likeness = |name: &str| strsim::normalized_damerau_levenshtein(&unknown, &letters(name));
    let nearest = known.into_iter().map(|name| (likeness(&name), name)).max_by(|a, b| a.0.total_cmp(&b.0));
    match nearest {
        Some((likeness, name)) if likeness > 0.6 => format!("; did you mean {name}?"),
        _ => String::new(),
    }
}
