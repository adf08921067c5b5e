//! Numbers that a device spells out in digits: BCD, and hex or decimal text.

use super::ByteOrder;

/// How a number is spelled. `width` is the least number of characters to write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Digits {
    /// Two decimal digits in each byte. With a sign, the highest bit is set for a negative number.
    Bcd {
        has_sign: bool,
    },
    Hex {
        width: usize,
    },
    /// With `decimals`, the number counts in steps of its last decimal. Without, it has any number
    /// of them, and is read with an exponent.
    Decimal {
        width: usize,
        decimals: Option<u8>,
    },
}

impl Digits {
    /// `None` if the bytes spell no such number.
    pub fn read(self, bytes: &[u8], order: ByteOrder) -> Option<u64> {
        match self {
            Self::Bcd { has_sign } => {
                let (number, sign) = (order.read(bytes), sign_bit(has_sign, bytes));
                let magnitude: i64 = format!("{:x}", number & !sign).parse().ok()?;
                Some(if number & sign == 0 { magnitude } else { -magnitude } as u64)
            }
            Self::Hex { .. } => {
                let text = text_of(bytes)?;
                hex(text.strip_prefix("0x").unwrap_or(text))
            }
            Self::Decimal { decimals, .. } => {
                let (digits, exponent) = decimal(bytes)?;
                let shift = i32::from(exponent) + i32::from(decimals.unwrap_or(0));
                let power = 10_i64.checked_pow(shift.unsigned_abs())?;
                let number = match shift {
                    0.. => digits.checked_mul(power)?,
                    _ => (digits % power == 0).then_some(digits / power)?,
                };
                Some(number as u64)
            }
        }
    }

    /// A number that does not fit is cut, and so reads as another.
    pub fn write(self, number: u64, bytes: &mut [u8], order: ByteOrder) {
        match self {
            Self::Bcd { has_sign } => {
                let number = number as i64;
                let digits =
                    u128::from_str_radix(&number.unsigned_abs().to_string(), 16).unwrap_or(0);
                order.write(digits | sign_bit(has_sign && number < 0, bytes), bytes);
            }
            Self::Hex { width } => put_text(&format!("{number:0width$X}"), bytes),
            Self::Decimal { width, decimals } => {
                write_decimal(number as i64, decimals.unwrap_or(0), width, bytes);
            }
        }
    }
}

fn sign_bit(has_sign: bool, bytes: &[u8]) -> u128 {
    u128::from(has_sign) << (8 * bytes.len() - 1)
}

/// Without the spaces and NULs that pad it.
fn text_of(bytes: &[u8]) -> Option<&str> {
    Some(str::from_utf8(bytes).ok()?.trim_matches([' ', '\0']))
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text, 16).ok().filter(|_| !text.starts_with('+'))
}

/// The digits and the power of ten of a text such as `-012.50`, `0x1F` or `ON`.
pub fn decimal(bytes: &[u8]) -> Option<(i64, i8)> {
    let text = text_of(bytes)?;
    if let Some(digits) = text.strip_prefix("0x") {
        return Some((hex(digits)?.try_into().ok()?, 0));
    }
    if let Some(flag) = ["off", "on"].iter().position(|word| word.eq_ignore_ascii_case(text)) {
        return Some((flag as i64, 0));
    }
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    if fraction.len() > 18 || !fraction.bytes().all(|it| it.is_ascii_digit()) {
        return None;
    }
    Some(([whole, fraction].concat().parse().ok()?, -(fraction.len() as i8)))
}

/// Writes `digits` with a point before the last `decimals` of them, and zeros in front up to `width`.
pub fn write_decimal(digits: i64, decimals: u8, width: usize, bytes: &mut [u8]) {
    let (sign, decimals) = (if digits < 0 { "-" } else { "" }, usize::from(decimals));
    let least = width.saturating_sub(sign.len() + usize::from(decimals > 0)).max(decimals + 1);
    let mut text = format!("{sign}{:0least$}", digits.unsigned_abs());
    if decimals > 0 {
        text.insert(text.len() - decimals, '.');
    }
    put_text(&text, bytes);
}

fn put_text(text: &str, bytes: &mut [u8]) {
    bytes.fill(0);
    bytes.iter_mut().zip(text.bytes()).for_each(|(to, from)| *to = from);
}
