//! An input is the payload of a job, and also what a trusted key has signed.

use std::path::Path;

use super::{Reached, Target};
use crate::manage::State;
use crate::manage::job::{self, Refusal, Task, Update, to_signed_part};
use crate::manage::testing::{self, TestKey};
use crate::wire::JobResult;

/// Jobs, their signatures and their files.
pub const JOBS: Target = Target { run, seeds, heap_mib: 32 };

fn run(input: &[u8]) -> Reached {
    let keys = [TestKey(1).public()];
    // The last seed is signed, but by another key.
    assert!(job::open(input, &keys, "g").is_err(), "a job passes without its signature");
    job::claimed_id(input);
    let _ = JobResult::decode(input);

    let payload = TestKey(1).sign(input);
    let Ok((job, rest)) = job::open(&payload, &keys, "g") else {
        return job::open(input, &[TestKey(2).public()], "g").is_ok();
    };
    let mut state = State::default();
    assert_eq!((state.admit(&job), state.admit(&job)), (Ok(()), Err(Refusal::Repeat)));
    let Task::Config { files, .. } = job.task else { return true };
    let Ok(contents) = job::unpack(&files, rest) else { return false };
    for (file, contents) in files.iter().zip(contents) {
        let path = Path::new("/etc").join(&file.name);
        assert!(path.starts_with("/etc") && !path.iter().any(|part| part == ".."));
        assert_eq!(file.size, contents.len() as u64);
    }
    true
}

fn seeds() -> Vec<Vec<u8>> {
    let update =
        Update { url: "https://host/a".into(), size: 1, sha256: "00".into(), release: true };
    let tasks = [
        Task::Status,
        Task::Capture { bus: "a".into(), duration_ms: 1000 },
        Task::History { since_ms: 0, until_ms: 1, devices: vec!["a".into()], points: vec![] },
        Task::Certificate { chain: "a".into() },
        Task::Update(update),
    ];
    let mut seeds = Vec::from(tasks.map(|task| to_signed_part(&testing::job(7, task), &[])));
    seeds.push(testing::config_job(7, &[("ampgate.toml", "[gateway]"), ("a/b.toml", "c")]));
    seeds.push(TestKey(2).sign(&seeds[0]));
    seeds
}
