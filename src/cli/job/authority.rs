//! Hands a gateway's certificate signing request to the vendor's CA program.

use std::ffi::OsString;
use std::process::Stdio;
use std::time::Duration;

use rustls::pki_types::CertificateSigningRequestDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::order::certificates_in;
use crate::observe::printable;

const TIMEOUT: Duration = Duration::from_mins(2);

/// The chain that `program` makes of `request`, which has come on the topic of `gateway`.
pub async fn issue(program: &[OsString], gateway: &str, request: &str) -> Result<String, String> {
    // A gateway must not get a certificate under another's name, or as a CA.
    let mut requests = CertificateSigningRequestDer::pem_slice_iter(request.as_bytes());
    let is_plain =
        matches!(requests.next(), Some(Ok(der)) if crate::tls::requests_only(&der, gateway));
    if !is_plain || request.matches("-----BEGIN").count() != 1 {
        return Err(format!("its request asks for something else than the name {gateway}"));
    }
    let (name, arguments) = program.split_first().ok_or("there is no CA program")?;
    let run = async {
        let mut command = Command::new(name);
        command.args(arguments).env("AMPGATE_GATEWAY", gateway).kill_on_drop(true);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            // A program that fails may not read it, and its own words say more.
            let _ = stdin.write_all(request.as_bytes()).await;
        }
        child.wait_with_output().await
    };
    let output =
        tokio::time::timeout(TIMEOUT, run).await.map_err(|_| "the CA program takes too long")?;
    let output = output.map_err(|error| format!("{}: {error}", name.display()))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(format!(
            "the CA program has ended with {}: {}",
            output.status,
            printable(said.trim())
        ));
    }
    // cfssl prints JSON.
    let json: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    certificates_in(json["cert"].as_str().map_or(&output.stdout, str::as_bytes))
        .map_err(|_| "the CA program has printed no certificate in PEM".into())
}
