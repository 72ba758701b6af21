//! Fills in the placeholders in the remedies that `doctor` and `check` print.

/// Replaces each `{word}` by its value. A value that itself holds braces stays as it is.
pub(crate) fn fill(template: &str, value_of: impl Fn(&str) -> String) -> String {
    let mut text = String::new();
    let mut rest = template;
    while let Some((before, after)) = rest.split_once('{') {
        let (word, after) = after.split_once('}').expect("a template closes its braces");
        text += before;
        text += &value_of(word);
        rest = after;
    }
    text + rest
}
