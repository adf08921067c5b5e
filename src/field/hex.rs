//! Hex digits, in either case, as the text protocols and logs have them.

/// Up to 8 digits. Unlike `from_str_radix`, it takes no sign.
pub fn number(digits: &[u8]) -> Option<u32> {
    let shift_in = |number: u32, &digit: &u8| Some(number << 4 | char::from(digit).to_digit(16)?);
    (1..=8).contains(&digits.len()).then(|| digits.iter().try_fold(0, shift_in))?
}

/// One item for each pair of digits: `None` for a bad pair, and for half of one.
pub fn bytes(digits: &[u8]) -> impl Iterator<Item = Option<u8>> {
    digits.chunks(2).map(|pair| number(pair).filter(|_| pair.len() == 2).map(|byte| byte as u8))
}

pub fn put(out: &mut Vec<u8>, bytes: &[u8]) {
    let digit = |nibble: u8| b"0123456789ABCDEF"[usize::from(nibble)];
    out.extend(bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 0xF)]));
}
