//! Writes and reads strings in the syntax of Go's `%q`, which etcd's tools use for keys and values, and
//! splits typed lines into words.

use std::ffi::OsString;
use std::fmt::{self, Write};
use std::os::unix::ffi::OsStringExt;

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
            for byte in chunk.invalid() {
                write!(f, "\\x{byte:02x}")?;
            }
        }
        f.write_char('"')
    }
}

/// Whether Go prints the character unescaped. Rust and Go agree on that, except that Rust also escapes a
/// combining mark at the start of a string. So the character is tested after a letter.
pub(crate) fn is_printable(c: char) -> bool {
    String::from_iter(['a', c]).escape_debug().count() == 2
}

/// Reads a string in Go's `%q` syntax from the start of `text`, and advances `text` past it. `None` if it is
/// malformed.
pub(crate) fn take_quoted(text: &mut &[u8]) -> Option<Vec<u8>> {
    let mut rest = text.strip_prefix(b"\"")?;
    let mut bytes = Vec::new();
    loop {
        match *rest.split_off_first()? {
            b'"' => break,
            b'\\' => take_escape(&mut rest, &mut bytes)?,
            byte => bytes.push(byte),
        }
    }
    *text = rest;
    Some(bytes)
}

/// Reads the escape that follows a backslash from the start of `rest`, and appends what it stands for.
fn take_escape(rest: &mut &[u8], bytes: &mut Vec<u8>) -> Option<()> {
    let number = |digits: &[u8], radix| u32::from_str_radix(str::from_utf8(digits).ok()?, radix).ok();
    if rest.first()?.is_ascii_digit() {
        let octal = number(rest.split_off(..3)?, 8)?;
        bytes.push(u8::try_from(octal).ok()?);
        return Some(());
    }
    match *rest.split_off_first()? {
        itself @ (b'"' | b'\\') => bytes.push(itself),
        b'x' => bytes.push(number(rest.split_off(..2)?, 16)? as u8),
        letter @ (b'u' | b'U') => {
            let digits: usize = if letter == b'u' { 4 } else { 8 };
            let code = number(rest.split_off(..digits)?, 16)?;
            bytes.extend(char::from_u32(code)?.to_string().bytes());
        }
        // These letters stand for the control characters 7 to 13, in order.
        letter => bytes.push(7 + b"abtnvfr".iter().position(|known| *known == letter)? as u8),
    }
    Some(())
}

/// Splits a typed line into words, each bare, in single quotes, or in double quotes with Go's escapes. `None`
/// if a quote is not closed or an escape is bad.
pub(crate) fn words(mut line: &[u8]) -> Option<Vec<OsString>> {
    let mut words = Vec::new();
    loop {
        line = line.trim_ascii_start();
        let word = match line {
            [] => return Some(words),
            [b'"', ..] => take_quoted(&mut line)?,
            [b'\'', rest @ ..] => {
                let len = rest.iter().position(|byte| *byte == b'\'')?;
                line = &rest[len + 1..];
                rest[..len].to_vec()
            }
            _ => {
                let len = line.iter().take_while(|byte| !byte.is_ascii_whitespace()).count();
                line.split_off(..len)?.to_vec()
            }
        };
        words.push(OsString::from_vec(word));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn words_undo_quoting_and_refuse_what_is_cut_short() {
        let all_bytes = Vec::from_iter(0..=255);
        let line = format!(" a'b  'c \"d' {} \"\\101\\u00e9\"\n", super::Quoted(&all_bytes));
        let words = super::words(line.as_bytes()).unwrap();
        let words: Vec<_> = words.iter().map(|word| word.as_encoded_bytes()).collect();
        assert_eq!(words, [b"a'b", &b"c \"d"[..], &all_bytes, "Aé".as_bytes()]);
        for cut in ["'a", "\"a", "\"\\x1", "\"\\q\"", "\"\\777\""] {
            assert_eq!(super::words(cut.as_bytes()), None, "{cut}");
        }
    }

    #[test]
    fn only_printable_characters_pass() {
        let bytes = ["a\"\\\t\r\x1b\x7f é\u{301}\u{a0}\u{e0001}".as_bytes(), b"\xff"].concat();
        let expected = "\"a\\\"\\\\\\t\\r\\x1b\\x7f é\u{301}\\u00a0\\U000e0001\\xff\"";
        assert_eq!(super::Quoted(&bytes).to_string(), expected);
    }
}
