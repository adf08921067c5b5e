//! The jobs that have come from the broker and are not on the flash yet.
//!
//! The broker forgets a publish when it is acknowledged, so a job is acknowledged only once it has
//! been stored or refused. MQTT wants acknowledgements in order, so those of later publishes wait.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::mqtt::PacketId;

/// A job that comes while this many are waiting is dropped and counted.
const MAX_JOBS: usize = 24;

/// Takes each incoming publish of the main connection, and says when to acknowledge it.
#[derive(Default)]
pub struct JobInbox {
    /// Each with the number of acknowledgements that are queued before its own.
    jobs: VecDeque<(Bytes, u64)>,
    /// Each unacknowledged publish has a 16-bit id of its own, which bounds this queue.
    acks: VecDeque<PacketId>,
    /// How many acknowledgements have left that queue.
    released: u64,
    pub dropped: u64,
}

impl JobInbox {
    /// `job` is `None` for a publish on another topic.
    pub fn receive(&mut self, job: Option<&Bytes>, packet_id: Option<PacketId>) {
        match job {
            Some(_) if self.jobs.len() == MAX_JOBS => self.dropped += 1,
            Some(job) => self.jobs.push_back((job.clone(), self.released + self.acks.len() as u64)),
            None => {}
        }
        if self.acks.len() < usize::from(u16::MAX) {
            self.acks.extend(packet_id);
        }
    }

    /// The oldest job. It stays until [`Self::remove_first`].
    pub fn first(&self) -> Option<Bytes> {
        self.jobs.front().map(|(job, _)| job.clone())
    }

    pub fn remove_first(&mut self) {
        self.jobs.pop_front();
    }

    /// The next publish to acknowledge. Call until it returns `None`.
    pub fn poll_ack(&mut self) -> Option<PacketId> {
        if self.jobs.front().is_some_and(|(_, acks_before)| *acks_before <= self.released) {
            return None;
        }
        let id = self.acks.pop_front()?;
        self.released += 1;
        Some(id)
    }

    /// The ids mean nothing on the next connection. The broker sends those publishes again.
    pub fn connection_ended(&mut self) {
        self.released += self.acks.len() as u64;
        self.acks.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_and_what_follows_it_are_acknowledged_only_when_it_is_stored() {
        let (mut inbox, job) = (JobInbox::default(), Bytes::from_static(b"job"));
        let acks =
            |inbox: &mut JobInbox| std::iter::from_fn(|| inbox.poll_ack()).collect::<Vec<_>>();
        let [one, two, three] = [1, 2, 3].map(PacketId::new);
        inbox.receive(None, Some(one));
        inbox.receive(Some(&job), Some(two));
        inbox.receive(None, Some(three));
        assert_eq!(acks(&mut inbox), [one]);
        inbox.remove_first();
        assert_eq!(acks(&mut inbox), [two, three]);

        inbox.receive(Some(&job), Some(one));
        inbox.connection_ended();
        inbox.receive(None, Some(two));
        assert_eq!(inbox.first(), Some(job.clone()));
        inbox.remove_first();
        assert_eq!(acks(&mut inbox), [two]);

        (0..MAX_JOBS + 3).for_each(|_| inbox.receive(Some(&job), None));
        assert_eq!(inbox.dropped, 3);
    }
}
