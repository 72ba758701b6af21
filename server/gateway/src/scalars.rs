//! The spellings of integers and bytes that protobuf's JSON allows.

use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::{Engine, alphabet};

/// Parses a JSON number whose value is whole. It never passes through a float, which would round an id.
pub fn integer(text: &str) -> Option<i128> {
    let (sign, unsigned) = text.strip_prefix('-').map_or((1, text), |unsigned| (-1, unsigned));
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, "0"));
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    if !is_digits(whole) || !is_digits(fraction) || (whole.len() > 1 && whole.starts_with('0')) {
        return None;
    }
    let digits = [whole, fraction].concat();
    let exponent = i64::from(exponent.parse::<i32>().ok()?);
    let significant = digits.trim_end_matches('0');
    if significant.is_empty() {
        return Some(0);
    }
    let zeros = u32::try_from(whole.len() as i64 + exponent - significant.len() as i64).ok()?;
    significant.parse::<i128>().ok()?.checked_mul(sign * 10_i128.checked_pow(zeros)?)
}

/// Decodes base64 in either alphabet, with all of its padding or none.
pub fn bytes(text: &str) -> Option<Vec<u8>> {
    const fn engine(alphabet: &alphabet::Alphabet) -> GeneralPurpose {
        let lenient = GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true);
        GeneralPurpose::new(alphabet, lenient.with_decode_padding_mode(DecodePaddingMode::Indifferent))
    }
    static ENGINES: [GeneralPurpose; 2] = [engine(&alphabet::STANDARD), engine(&alphabet::URL_SAFE)];
    // Tools such as `base64` wrap long output, so line breaks are ignored.
    let text = text.replace(['\r', '\n'], "");
    let is_half_padded = text.ends_with('=') && !text.len().is_multiple_of(4);
    if is_half_padded {
        return None;
    }
    ENGINES.iter().find_map(|engine| engine.decode(&text).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_are_exact() {
        let whole = [
            ("0", 0),
            ("-0.0e9", 0),
            ("-12", -12),
            ("1e3", 1000),
            ("1.50E+1", 15),
            ("100e-2", 1),
            ("0.5e1", 5),
        ];
        for (text, value) in whole.into_iter().chain([("18446744073709551615", u64::MAX.into())]) {
            assert_eq!(integer(text), Some(value), "{text}");
        }
        for text in
            ["", "-", "+1", " 1", "01", "1.", ".5", "1.5", "1e", "1e-1", "0x1", "1e99", "1e9999999999"]
        {
            assert_eq!(integer(text), None, "{text}");
        }
    }
}
