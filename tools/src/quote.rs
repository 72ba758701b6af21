use std::fmt::{self, Write};

/// Any bytes as Go's `%q` writes them: on one line, reversible, and harmless to a terminal.
pub(crate) struct Quoted<'a>(pub &'a [u8]);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        for chunk in self.0.utf8_chunks() {
            for c in chunk.valid().chars() {
                match c {
                    '"' | '\\' => write!(f, "\\{c}"),
                    '\x07'..='\r' => write!(f, "\\{}", char::from(b"abtnvfr"[c as usize - 7])),
                    ' '..='~' => f.write_char(c),
                    '\0'..='\x7f' => write!(f, "\\x{:02x}", c as u32),
                    _ if is_printable(c) => f.write_char(c),
                    '\0'..='\u{ffff}' => write!(f, "\\u{:04x}", c as u32),
                    _ => write!(f, "\\U{:08x}", c as u32),
                }?;
            }
            chunk.invalid().iter().try_for_each(|byte| write!(f, "\\x{byte:02x}"))?;
        }
        f.write_char('"')
    }
}

/// Rust and Go agree on what prints, but Rust also escapes a combining mark that starts a string.
pub(crate) fn is_printable(c: char) -> bool {
    String::from_iter(['a', c]).escape_debug().count() == 2
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_printable_characters_pass() {
        let bytes = ["a\"\\\t\r\x1b\x7f é\u{301}\u{a0}\u{e0001}".as_bytes(), b"\xff"].concat();
        let expected = "\"a\\\"\\\\\\t\\r\\x1b\\x7f é\u{301}\\u00a0\\U000e0001\\xff\"";
        assert_eq!(super::Quoted(&bytes).to_string(), expected);
    }
}
