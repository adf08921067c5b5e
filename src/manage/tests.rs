use super::changes::{Changes, Replacement};
use super::installer::Record;
use super::job::{self, MAX_JOB_BYTES, Refusal, Task, Update, to_signed_part};
use super::testing::{TestKey, config_job, job};
use super::trust::{Rotation, Trust};
use super::{Stage, State, Trial, store};
use crate::storage::simulated::{Mishap, SimulatedDisk};
use crate::wire::{JobResult, JobState};

fn update() -> Task {
    Task::Update(Update { url: "https://a/b".into(), size: 1, sha256: "00".into(), release: true })
}

fn signed(key: u8, id: u64, task: Task) -> Vec<u8> {
    TestKey(key).sign(&to_signed_part(&job(id, task), &[]))
}

#[test]
fn only_a_whole_job_from_a_known_key_for_this_gateway_opens() {
    let keys = [TestKey(1).public(), TestKey(2).public()];
    let open = |payload: &[u8], gateway| job::open(payload, &keys, gateway).map(|(job, _)| job);
    let good = signed(2, 5, Task::Logs);
    assert_eq!(open(&good, "g"), Ok(job(5, Task::Logs)));
    assert_eq!(open(&good, "h"), Err(Refusal::OtherGateway));
    assert_eq!(open(&signed(3, 5, Task::Logs), "g"), Err(Refusal::BadSignature));
    assert_eq!(open(&to_signed_part(&job(5, Task::Logs), &[]), "g"), Err(Refusal::Unsigned));
    assert_eq!(open(&TestKey(1).sign(&vec![b' '; MAX_JOB_BYTES]), "g"), Err(Refusal::TooLarge));
    // Such as a release's checksums, signed with the same key.
    assert!(matches!(open(&TestKey(1).sign(b"00  a.deb\n"), "g"), Err(Refusal::Malformed(_))));

    let signed_start = good.len() - to_signed_part(&job(5, Task::Logs), &[]).len();
    for at in signed_start..good.len() {
        let mut changed = good.clone();
        changed[at] ^= 1;
        assert_eq!(open(&changed, "g"), Err(Refusal::BadSignature));
    }
}

#[test]
fn a_file_cannot_leave_the_folder_or_outgrow_its_entry() {
    let unpack = |signed: Vec<u8>, extra: u64| {
        let payload = TestKey(1).sign(&signed);
        let (job, rest) = job::open(&payload, &[TestKey(1).public()], "g").unwrap();
        let Task::Config { mut files, .. } = job.task else { panic!() };
        files[0].size += extra;
        job::unpack(&files, rest)
    };
    let two = config_job(1, &[("a", "12"), ("b/c", "3")]);
    assert_eq!(unpack(two.clone(), 0).unwrap(), [&b"12"[..], b"3"]);
    assert!(unpack(two.clone(), 1).unwrap_err().contains("sizes"));
    assert!(unpack(two, 1 << 40).unwrap_err().contains("at most"));
    for name in ["../a", "/etc/passwd", "a/../../b", "", "a\0"] {
        assert!(unpack(config_job(1, &[(name, "1")]), 0).unwrap_err().contains("not a path"));
    }
}

#[test]
fn in_any_order_a_job_is_taken_at_most_once_and_no_change_follows_a_newer_one() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut state, mut taken, mut newest_update) = (State::default(), Vec::new(), 0);
    for step in 1..3000 {
        let id = (step / 4 + random.u64(..200)).saturating_sub(100).max(1);
        let is_update = id.is_multiple_of(3);
        if state.admit(&job(id, if is_update { update() } else { Task::Status })).is_ok() {
            assert!(!taken.contains(&id) && (!is_update || id > newest_update));
            newest_update = if is_update { id } else { newest_update };
            taken.push(id);
            state.delivered();
        }
    }
    assert!(taken.len() > 300 && !taken.is_sorted());
}

#[test]
fn a_full_queue_refuses_a_job_without_using_up_its_id() {
    let mut state = State::default();
    (1..=16).for_each(|id| state.admit(&job(id, Task::Status)).unwrap());
    assert_eq!(state.admit(&job(17, Task::Status)), Err(Refusal::QueueFull));
    assert_eq!(state.admit(&job(16, Task::Status)), Err(Refusal::Repeat));
    state.delivered();
    assert_eq!(state.admit(&job(17, Task::Status)), Ok(()));
    assert_eq!([(); 4].map(|()| state.begin()), [true, true, true, false]);
}

/// Takes a `config` job as far as the disk lets it, in the driver's steps. A result counts as
/// published once it is stored. The broker sends the job until it has been stored.
fn run_config_job(disk: &SimulatedDisk, results: &mut Vec<JobResult>) -> std::io::Result<State> {
    let mut state = store::load(disk)?;
    if matches!(state.stage, Stage::Trial(_)) {
        state.start_up();
        store::save(disk, &state)?;
    }
    if state.admit(&job(7, Task::Config { files: Vec::new(), replace: false })).is_ok() {
        store::write(disk, "job-7", b"job")?;
        store::save(disk, &state)?;
    }
    while !state.queue.is_empty() {
        match state.stage.clone() {
            Stage::Waiting | Stage::Running(_) => {
                assert_eq!(store::read(disk, "job-7")?, b"job");
                let file = Replacement { stored: "file-new".into(), size: 3, replaces: None };
                store::write(disk, &file.stored, b"new")?;
                let changes = Changes { files: [("a".into(), file)].into(), certificate: None };
                state.stage = Stage::Trial(Trial { changes, ..Trial::default() }.into());
            }
            Stage::Trial(_) => state.finish(JobResult::new(7, "config", JobState::Succeeded, "")),
            Stage::Done(result) => {
                results.push(result);
                state.delivered();
            }
        }
        store::save(disk, &state)?;
    }
    store::tidy(disk, &state)?;
    Ok(state)
}

#[test]
fn a_power_cut_at_any_step_leaves_one_result_that_tells_what_is_in_force() {
    let whole = SimulatedDisk::default();
    run_config_job(&whole, &mut Vec::new()).unwrap();
    let (steps, mut endings) = (whole.state().steps, Vec::new());
    for step in 0..steps {
        for seed in 0..4 {
            let (disk, mut results) = (SimulatedDisk::default(), Vec::new());
            disk.state().mishap = Some((step, Mishap::Halt));
            let _ = run_config_job(&disk, &mut results);
            disk.cut_power(&mut fastrand::Rng::with_seed(seed));
            disk.state().mishap = None;
            disk.state().has_halted = false;
            let state = run_config_job(&disk, &mut results).unwrap();
            results.dedup();
            let [result] = &results[..] else { panic!("step {step}: {results:?}") };
            let is_kept = result.state == JobState::Succeeded;
            assert_eq!(state.changes.files.len(), usize::from(is_kept));
            assert_eq!(store::read(&disk, "file-new").unwrap() == b"new", is_kept);
            endings.push(result.state);
        }
    }
    assert!(endings.contains(&JobState::Failed) && endings.contains(&JobState::Succeeded));
}

#[test]
fn one_damaged_copy_of_the_state_costs_nothing_and_two_let_no_old_job_in() {
    let disk = SimulatedDisk::default();
    let state = run_config_job(&disk, &mut Vec::new()).unwrap();
    disk.tamper("state.a", |bytes| bytes[20] ^= 1);
    assert_eq!(store::load(&disk).unwrap(), state);
    disk.tamper("state.b", Vec::clear);
    assert!(store::load(&disk).is_err());
}

#[test]
fn keys_rotate_only_to_those_that_were_signed_and_until_the_board_has_others() {
    let [old, new, other] = [1, 2, 3].map(|it| vec![TestKey(it).public()]);
    let files = [format!("untrusted comment: x\r\n{}\r\n", new[0]).into_bytes()];
    assert!(Trust::default().rotated(&old, &other, &files).is_err());
    let trust = Trust::default().rotated(&old, &new, &files).unwrap();
    assert_eq!((trust.keys(&old), trust.keys(&other)), (&new[..], &other[..]));
    assert!(trust.rotated(&old, &old, &[]).is_err());
}

#[test]
fn the_installer_believes_signatures_and_not_the_gateway() {
    let [board, new, stranger] = [1, 2, 3].map(|it| vec![TestKey(it).public()]);
    let mut record = Record::default();
    assert!(record.admit(5, &signed(2, 5, update()), &board, "g").is_err());
    assert!(record.admit(5, &signed(1, 5, Task::Status), &board, "g").is_err());
    assert!(record.admit(9, &signed(1, 5, update()), &board, "g").is_err());
    assert!(record.admit(5, &signed(1, 5, update()), &board, "h").is_err());
    assert!(record.admit(5, &signed(1, 5, update()), &board, "g").is_ok());
    assert!(record.admit(5, &signed(1, 5, update()), &board, "g").is_err());
    assert!(record.admit(4, &signed(1, 4, update()), &board, "g").is_err());

    let payload = TestKey(1).sign(&config_job(6, &[("new.pub", &new[0])]));
    assert!(record.rotate(&Rotation { job: 6, keys: stranger }, &payload, &board, "g").is_err());
    record.rotate(&Rotation { job: 6, keys: new }, &payload, &board, "g").unwrap();
    assert!(record.admit(7, &signed(1, 7, update()), &board, "g").is_err());
    assert!(record.admit(7, &signed(2, 7, update()), &board, "g").is_ok());
}
