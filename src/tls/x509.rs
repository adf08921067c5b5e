//! The few fields that we need from an X.509 certificate of any version (RFC 5280, section 4.1).
//!
//! rustls tells no dates, and reads no version 1 certificate. Nothing here decides whom to trust.

use std::time::UNIX_EPOCH;

// Tags of DER (ITU-T X.690, section 8.1.2).
const SEQUENCE: u8 = 0x30;
const INTEGER: u8 = 0x02;
const VERSION: u8 = 0xA0;
const UTC_TIME: u8 = 0x17;
const GENERALIZED_TIME: u8 = 0x18;

/// A parsed certificate, whose signature has not been checked.
pub struct Certificate<'a> {
    /// In seconds since 1970. It is 0 for an earlier time.
    pub not_before: u64,
    /// In seconds since 1970.
    pub not_after: u64,
    /// The whole `SubjectPublicKeyInfo`, with its tag and length.
    pub public_key: &'a [u8],
}

impl<'a> Certificate<'a> {
    pub fn parse(der: &'a [u8]) -> Option<Self> {
        let mut fields = Reader(der).take(SEQUENCE)?.take(SEQUENCE)?;
        // Version 1 lacks this field.
        fields.take(VERSION);
        let _serial_number = fields.take(INTEGER)?;
        let _signature = fields.take(SEQUENCE)?;
        let _issuer = fields.take(SEQUENCE)?;
        let mut validity = fields.take(SEQUENCE)?;
        let not_before = validity.time().unwrap_or_default();
        let not_after = validity.time()?;
        let _subject = fields.take(SEQUENCE)?;
        let rest = fields.0;
        fields.take(SEQUENCE)?;
        Some(Self { not_before, not_after, public_key: &rest[..rest.len() - fields.0.len()] })
    }
}

/// Whether a certificate signing request (RFC 2986, section 4) asks for the common name `name` and
/// for nothing else.
#[cfg(feature = "fleet")]
pub fn requests_only(der: &[u8], name: &str) -> bool {
    const SET: u8 = 0x31;
    const OID: u8 = 0x06;
    const UTF8_STRING: u8 = 0x0C;
    const ATTRIBUTES: u8 = 0xA0;
    const COMMON_NAME: &[u8] = &[0x55, 4, 3];
    let check = || {
        let mut fields = Reader(der).take(SEQUENCE)?.take(SEQUENCE)?;
        let _version = fields.take(INTEGER)?;
        let mut subject = fields.take(SEQUENCE)?;
        let _public_key = fields.take(SEQUENCE)?;
        let attributes = fields.take(ATTRIBUTES)?;
        let mut set = subject.take(SET)?;
        let mut pair = set.take(SEQUENCE)?;
        let is_name =
            pair.take(OID)?.0 == COMMON_NAME && pair.take(UTF8_STRING)?.0 == name.as_bytes();
        Some(is_name && [subject, set, attributes].iter().all(|rest| rest.0.is_empty()))
    };
    check() == Some(true)
}

/// DER elements, one after another.
struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    /// The contents of the next element. It takes nothing unless that has this tag.
    fn take(&mut self, tag: u8) -> Option<Self> {
        let (&first, rest) = self.0.strip_prefix(&[tag])?.split_first()?;
        // With its top bit set, the first byte says how many bytes the length has.
        let (length, rest) = match first {
            0..=0x7F => (usize::from(first), rest),
            0x81..=0x83 => {
                let (bytes, rest) = rest.split_at_checked(usize::from(first & 0x7F))?;
                (bytes.iter().fold(0, |length, &byte| length << 8 | usize::from(byte)), rest)
            }
            _ => return None,
        };
        let (contents, rest) = rest.split_at_checked(length)?;
        self.0 = rest;
        Some(Self(contents))
    }

    /// The next element as seconds since 1970. A year of two digits is from 1950 to 2049
    /// (RFC 5280, section 4.1.2.5.1).
    fn time(&mut self) -> Option<u64> {
        let digits = match self.take(UTC_TIME) {
            Some(Self(time @ [b'5'..=b'9', ..])) => [b"19", time].concat(),
            Some(Self(time)) => [b"20", time].concat(),
            None => self.take(GENERALIZED_TIME)?.0.to_vec(),
        };
        let mut text =
            String::from_utf8(digits).ok().filter(|it| it.is_ascii() && it.len() == 15)?;
        for (at, separator) in [(12, ':'), (10, ':'), (8, 'T'), (6, '-'), (4, '-')] {
            text.insert(at, separator);
        }
        Some(humantime::parse_rfc3339(&text).ok()?.duration_since(UNIX_EPOCH).ok()?.as_secs())
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, KeyPair, PublicKeyData, date_time_ymd};

    use super::*;

    fn certificate(last_year: i32, key: &KeyPair) -> Vec<u8> {
        let mut params = CertificateParams::default();
        params.not_after = date_time_ymd(last_year, 1, 1);
        params.self_signed(key).unwrap().der().to_vec()
    }

    #[test]
    fn both_forms_of_time_are_read() {
        let key = KeyPair::generate().unwrap();
        for (year, seconds) in [(1999, 915_148_800), (2049, 2_493_072_000), (2050, 2_524_608_000)] {
            let der = certificate(year, &key);
            let parsed = Certificate::parse(&der).unwrap();
            assert_eq!(parsed.not_after, seconds);
            assert_eq!(parsed.public_key, key.subject_public_key_info());
        }
    }

    #[test]
    fn a_certificate_that_is_cut_short_is_refused_and_a_damaged_one_causes_no_panic() {
        let der = certificate(2030, &KeyPair::generate().unwrap());
        for at in 0..der.len() {
            assert!(Certificate::parse(&der[..at]).is_none());
            for byte in [0, 0x83, 0xFF] {
                Certificate::parse(&[&der[..at], &[byte], &der[at + 1..]].concat());
            }
        }
    }
}
