//! Signs jobs with a minisign secret key.

use std::io::{self, IsTerminal};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use minisign::{SecretKey, SecretKeyBox};

use crate::manage::job::{self, Job, MAX_JOB_BYTES, Task};
use crate::source::read_bounded;

/// A secret key, and the ids of the jobs that it signs.
pub struct Signer {
    key: SecretKey,
    /// The id of each gateway's first job. Two rollouts thus have one order on all gateways.
    pub first_id: u64,
    last_id: u64,
}

impl Signer {
    /// No error quotes the files.
    pub fn load(
        path: &Path,
        password_file: Option<&Path>,
        id: Option<u64>,
    ) -> Result<Self, String> {
        let text = read_text(path, "--key")?;
        let boxed = || SecretKeyBox::from(text.clone());
        let key = match SecretKey::from_unencrypted_box(boxed()) {
            Ok(key) => key,
            Err(_) if is_encrypted(&text) => {
                let password = password(password_file)?;
                SecretKey::from_box(boxed(), Some(password))
                    .map_err(|error| format!("--key: {error}"))?
            }
            Err(_) => {
                return Err("--key names no minisign secret key; `minisign -G` makes one".into());
            }
        };
        let first_id = id.unwrap_or_else(microseconds);
        Ok(Self { key, first_id, last_id: first_id })
    }

    /// An id for a job that follows from another.
    pub fn next_id(&mut self) -> u64 {
        self.last_id = microseconds().max(self.last_id + 1);
        self.last_id
    }

    /// The payload of a job for one gateway.
    pub fn sign(&self, id: u64, gateway: &str, task: Task, compressed: &[u8]) -> io::Result<Bytes> {
        let job = Job { id, gateways: vec![gateway.to_owned()], task };
        let signed = job::to_signed_part(&job, compressed);
        // The comments are short, because each byte goes over a metered link.
        let signature = minisign::sign(None, &self.key, &signed[..], Some("job"), Some("job"));
        let payload = [signature.map_err(io::Error::other)?.to_bytes(), signed].concat();
        if payload.len() > MAX_JOB_BYTES {
            let bytes = payload.len();
            let why = format!(
                "the job has {bytes} bytes when compressed, and at most {MAX_JOB_BYTES} are allowed"
            );
            return Err(io::Error::other(why));
        }
        Ok(payload.into())
    }
}

fn microseconds() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64
}

/// The lines of a file that are not empty, without the white space around them.
fn read_text(path: &Path, option: &str) -> Result<String, String> {
    let bytes = read_bounded(path).map_err(|why| format!("the file of {option} {why}"))?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let lines = text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty());
    Ok(lines.collect::<Vec<_>>().join("\n"))
}

/// An encrypted key starts with the names of its algorithms, `Ed` and `Sc`, in base64.
fn is_encrypted(key: &str) -> bool {
    key.lines().nth(1).is_some_and(|line| line.starts_with("RWRTY"))
}

fn password(file: Option<&Path>) -> Result<String, String> {
    match file {
        Some(path) => {
            let bytes =
                read_bounded(path).map_err(|why| format!("the key's password file {why}"))?;
            Ok(encoding_rs::UTF_8.decode(&bytes).0.lines().next().unwrap_or_default().to_owned())
        }
        None if io::stdin().is_terminal() => {
            rpassword::prompt_password("The key's password: ").map_err(|error| error.to_string())
        }
        None => Err("the key has a password; give it with --key-password-file".into()),
    }
}
