//! Signs jobs for the tests and the fuzzer, in minisign's format without a prehash.

use base64::prelude::{BASE64_STANDARD, Engine};
use miniz_oxide::deflate::compress_to_vec_zlib;
use ring::signature::{Ed25519KeyPair, KeyPair};

use super::job::{FileEntry, Job, Task, to_signed_part};

/// A key pair that follows from one byte, which is also its id.
pub struct TestKey(pub u8);

impl TestKey {
    #[expect(clippy::unwrap_used, reason = "it is never shipped")]
    fn pair(&self) -> Ed25519KeyPair {
        Ed25519KeyPair::from_seed_unchecked(&[self.0; 32]).unwrap()
    }

    pub fn public(&self) -> String {
        BASE64_STANDARD
            .encode([b"Ed", &[self.0; 8][..], self.pair().public_key().as_ref()].concat())
    }

    /// `signed`, after its signature.
    pub fn sign(&self, signed: &[u8]) -> Vec<u8> {
        let signature = self.pair().sign(signed);
        let first = BASE64_STANDARD.encode([b"Ed", &[self.0; 8][..], signature.as_ref()].concat());
        let second = BASE64_STANDARD.encode(self.pair().sign(&[signature.as_ref(), b"x"].concat()));
        let lines = format!("untrusted comment: x\n{first}\ntrusted comment: x\n{second}\n");
        [lines.as_bytes(), signed].concat()
    }
}

/// A job for the gateway `g`.
pub fn job(id: u64, task: Task) -> Job {
    Job { id, gateways: vec!["g".into()], task }
}

/// The part to sign of a `config` job with these names and texts.
pub fn config_job(id: u64, files: &[(&str, &str)]) -> Vec<u8> {
    let entry = |&(name, text): &(&str, &str)| FileEntry {
        name: name.into(),
        size: text.len() as u64,
        executable: false,
    };
    let task = Task::Config { files: files.iter().map(entry).collect(), replace: false };
    let all: String = files.iter().map(|(_, text)| *text).collect();
    to_signed_part(&job(id, task), &compress_to_vec_zlib(all.as_bytes(), 6))
}
