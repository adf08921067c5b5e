//! TLS settings from PEM files, and TLS failures in words.

mod x509;

use std::fmt::Display;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{AlertDescription, CertificateError, ClientConfig, RootCertStore, ServerConfig};

#[cfg(feature = "fleet")]
pub use x509::requests_only;

/// The contents of the PEM files. Without a CA, a client trusts the system's.
pub struct Pems {
    pub ca: Option<Vec<u8>>,
    pub cert: Option<Vec<u8>>,
    pub key: Option<Vec<u8>>,
}

/// The TLS setting that an error is about.
#[derive(Clone, Copy, Debug)]
pub enum Part {
    Ca,
    Cert,
    Key,
    Alpn,
}

impl Part {
    /// Its key in the configuration.
    pub fn key(self) -> &'static str {
        match self {
            Self::Ca => "ca_file",
            Self::Cert => "cert_file",
            Self::Key => "key_file",
            Self::Alpn => "alpn",
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Ca => "the CA file",
            Self::Cert => "the certificate file",
            Self::Key => "the key file",
            Self::Alpn => "an ALPN name",
        }
    }
}

/// A setting that cannot be used. Its text never quotes a key.
#[derive(Debug, thiserror::Error)]
#[error("{why}")]
pub struct TlsError {
    pub part: Part,
    why: String,
}

fn wrong(part: Part, why: impl Display) -> TlsError {
    TlsError { part, why: why.to_string() }
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but is far smaller than aws-lc"
)]
/// The cryptography of every TLS connection.
pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Checks the lengths that RFC 7301, section 3.1, allows.
pub fn check_alpn(names: &[String]) -> Result<(), TlsError> {
    if names.iter().any(|name| !(1..=255).contains(&name.len())) {
        return Err(wrong(Part::Alpn, "an ALPN name must have 1 to 255 bytes"));
    }
    Ok(())
}

/// The settings of a client, which shows a certificate if `pems` has one.
pub fn client_config(pems: &Pems, alpn: &[String]) -> Result<Arc<ClientConfig>, TlsError> {
    check_alpn(alpn)?;
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| wrong(Part::Ca, error))?
        .with_root_certificates(roots(pems.ca.as_deref())?);
    let mut config = match (&pems.cert, &pems.key) {
        (None, None) => builder.with_no_client_auth(),
        (Some(_), None) => {
            return Err(wrong(Part::Cert, "a client certificate needs its key file too"));
        }
        (None, Some(_)) => return Err(wrong(Part::Key, "a key needs its certificate file too")),
        (Some(cert), Some(key)) => builder
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity(cert, key)?))),
    };
    config.alpn_protocols = alpn.iter().map(|name| name.as_bytes().to_vec()).collect();
    Ok(Arc::new(config))
}

/// The settings for a download, which trusts the system's CAs and those of `more`. They guard only
/// the URL, because the file is checked by its signed hash.
pub fn download_config(more: Option<&[u8]>) -> Result<Arc<ClientConfig>, TlsError> {
    let mut all = roots(None).unwrap_or_else(|_| RootCertStore::empty());
    if more.is_some() {
        all.roots.extend(roots(more)?.roots);
    }
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| wrong(Part::Ca, error))?;
    Ok(Arc::new(builder.with_root_certificates(all).with_no_client_auth()))
}

/// A client's certificate with its key. rustls's own check of the pair refuses X.509 version 1,
/// which OpenSSL made by default until 3.2, and which brokers accept.
pub fn identity(cert: &[u8], key: &[u8]) -> Result<CertifiedKey, TlsError> {
    let chain = certificates(cert, Part::Cert)?;
    let key = provider().key_provider.load_private_key(private_key(key)?);
    let key = key.map_err(|error| mismatched(&error))?;
    let Some(own) = chain.first().and_then(|der| x509::Certificate::parse(der)) else {
        return Err(wrong(Part::Cert, "the certificate file holds a damaged certificate"));
    };
    if key.public_key().is_some_and(|public_key| *public_key != *own.public_key) {
        return Err(mismatched(&"it belongs to another certificate"));
    }
    Ok(CertifiedKey::new(chain, key))
}

/// When a file stops being of use, in seconds since 1970. A chain needs each of its certificates,
/// and a set of CAs needs only one.
pub fn expiry(pem: &[u8], part: Part) -> Option<u64> {
    let all = certificates(pem, part).ok()?;
    let ends = all.iter().filter_map(|der| Some(x509::Certificate::parse(der)?.not_after));
    if matches!(part, Part::Ca) { ends.max() } else { ends.min() }
}

/// When the first certificate of a file is valid, in seconds since 1970.
pub fn validity(pem: &[u8]) -> Option<std::ops::Range<u64>> {
    let chain = certificates(pem, Part::Cert).ok()?;
    let own = x509::Certificate::parse(chain.first()?)?;
    Some(own.not_before..own.not_after)
}

/// Seconds since 1970, in the form of RFC 3339.
pub fn date(seconds: u64) -> impl Display {
    let seconds = seconds.min(crate::model::MAX_UNIX_MS as u64 / 1000);
    humantime::format_rfc3339_seconds(
        std::time::UNIX_EPOCH + std::time::Duration::from_secs(seconds),
    )
}

/// With a CA, every client must show a certificate that it has signed.
pub fn server_config(pems: &Pems) -> Result<Arc<ServerConfig>, TlsError> {
    let (cert, key) = match (&pems.cert, &pems.key) {
        (Some(cert), Some(key)) => (certificates(cert, Part::Cert)?, private_key(key)?),
        (Some(_), None) => return Err(wrong(Part::Cert, "a certificate needs its key file too")),
        (None, _) => return Err(wrong(Part::Key, "a key needs its certificate file too")),
    };
    let verifier = match &pems.ca {
        Some(ca) => {
            WebPkiClientVerifier::builder_with_provider(roots(Some(ca))?.into(), provider())
                .build()
                .map_err(|error| wrong(Part::Ca, error))?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let builder = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(|error| wrong(Part::Cert, error))?
        .with_client_cert_verifier(verifier);
    builder.with_single_cert(cert, key).map(Arc::new).map_err(|error| mismatched(&error))
}

/// Whether the first certificate of a chain was made out to `name`.
pub fn is_issued_to(chain: &[CertificateDer<'_>], name: &ServerName<'_>) -> bool {
    let parsed = chain.first().and_then(|it| rustls::server::ParsedCertificate::try_from(it).ok());
    parsed.is_some_and(|certificate| rustls::client::verify_server_name(&certificate, name).is_ok())
}

fn private_key(pem: &[u8]) -> Result<PrivateKeyDer<'static>, TlsError> {
    // The parser's own error could quote the key.
    PrivateKeyDer::from_pem_slice(without_bom(pem))
        .map_err(|_| wrong(Part::Key, "the key file holds no unencrypted private key in PEM form"))
}

fn mismatched(error: &dyn Display) -> TlsError {
    wrong(Part::Key, format!("the key cannot be used with the certificate: {error}"))
}

fn without_bom(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(pem)
}

/// The certificates of a PEM file, of which there must be one at least.
pub fn certificates(pem: &[u8], part: Part) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    match CertificateDer::pem_slice_iter(without_bom(pem)).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(wrong(
            part,
            format!(
                "{} holds no certificate in PEM form (-----BEGIN CERTIFICATE-----)",
                part.name()
            ),
        )),
    }
}

/// The CAs of a file, or else the system's.
pub fn roots(ca: Option<&[u8]>) -> Result<RootCertStore, TlsError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca {
        Some(pem) => certificates(pem, Part::Ca)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    if roots.is_empty() {
        return Err(wrong(
            Part::Ca,
            "found no usable CA certificate; name the broker's in a CA file",
        ));
    }
    Ok(roots)
}

/// The TLS failure inside `error`, if that is what it was.
pub fn cause<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a rustls::Error> {
    let mut chain = std::iter::successors(Some(error), |error| error.source());
    chain.find_map(|error| error.downcast_ref::<std::io::Error>()?.get_ref()?.downcast_ref())
}

/// Whether one side has refused the other's certificate or terms, as it will do again.
pub fn is_rejection(error: &rustls::Error) -> bool {
    use rustls::Error::{AlertReceived, InvalidCertificate, PeerIncompatible};
    match error {
        AlertReceived(AlertDescription::InternalError | AlertDescription::BadRecordMac) => false,
        AlertReceived(_) | InvalidCertificate(_) | PeerIncompatible(_) => true,
        _ => false,
    }
}

/// What a message calls the other end of a connection.
#[derive(Clone, Copy)]
pub enum Peer {
    Broker,
    Server,
}

/// Why a handshake failed, and what to look at.
pub fn explain(error: &rustls::Error, peer: Peer) -> String {
    use AlertDescription as Alert;
    use CertificateError as Cert;
    let peer = match peer {
        Peer::Broker => "the broker",
        Peer::Server => "the server",
    };
    let date = |time: &rustls::pki_types::UnixTime| date(time.as_secs());
    match error {
        rustls::Error::InvalidCertificate(cause) => match cause {
            Cert::UnknownIssuer | Cert::BadSignature => {
                format!(
                    "{peer}'s certificate is not signed by a CA that we trust (unknown issuer); check the CA file"
                )
            }
            Cert::NotValidForName | Cert::NotValidForNameContext { .. } => {
                format!("{peer}'s certificate is for another host name: {cause}")
            }
            Cert::ExpiredContext { time, not_after } => format!(
                "{peer}'s certificate expired at {}, and this board's clock says {}",
                date(not_after),
                date(time)
            ),
            Cert::NotValidYetContext { time, not_before } => format!(
                "{peer}'s certificate is not valid before {}, but this board's clock says {}; set the clock",
                date(not_before),
                date(time)
            ),
            Cert::Other(other) if other.to_string().contains("CaUsedAsEndEntity") => format!(
                "{peer} presents a CA's certificate as its own; make one with basicConstraints=CA:FALSE"
            ),
            Cert::Other(other) if other.to_string().contains("UnsupportedCertVersion") => format!(
                "{peer}'s certificate is of X.509 version 1, which cannot name a host; make one with a subjectAltName"
            ),
            _ => format!("{peer}'s certificate was refused: {cause}"),
        },
        rustls::Error::AlertReceived(Alert::CertificateRequired) => {
            format!("{peer} requires a client certificate; give a certificate file and a key file")
        }
        rustls::Error::AlertReceived(Alert::CertificateExpired) => {
            format!("{peer} says that our client certificate has expired")
        }
        rustls::Error::AlertReceived(
            alert @ (Alert::UnknownCA | Alert::BadCertificate | Alert::CertificateUnknown),
        ) => {
            format!("{peer} refused our client certificate ({alert:?})")
        }
        rustls::Error::InvalidMessage(_) => {
            format!("the other end does not speak TLS ({error}); check the port")
        }
        _ => format!("TLS failed: {error}"),
    }
}
