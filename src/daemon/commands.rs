//! Commands from within the gateway, whose senders wait for the result.

use std::cell::RefCell;

use tokio::sync::oneshot;

use super::handle::PipelineHandle;
use crate::clock;
use crate::config::consumer::Set;
use crate::consumers::{Attempt, Outcome};
use crate::control::Source;
use crate::model::{Action, Command, CommandResult, CommandStatus, Moment, PointValue};

use crate::wire::command::Encoding;

/// Submits the commands of the admin socket and of `set` consumers, and hands each its result.
/// The main loop passes every result to [`handle_result`](Self::handle_result).
pub struct Commands {
    pipeline: PipelineHandle,
    /// Each with its command's id. The socket's clients and the consumers' workers bound them.
    waiters: RefCell<Vec<(String, oneshot::Sender<CommandResult>)>>,
}

impl Commands {
    pub fn new(pipeline: PipelineHandle) -> Self {
        Self { pipeline, waiters: RefCell::default() }
    }

    pub fn handle_result(&self, result: &CommandResult) {
        // The end of a lease is a command's second result, for which nobody waits.
        if result.status == CommandStatus::Reverted {
            return;
        }
        for (_, waiter) in self.waiters.borrow_mut().extract_if(.., |(id, _)| *id == result.id) {
            // The waiter may have given up.
            let _ = waiter.send(result.clone());
        }
    }

    /// Submits a command and waits for its result. `None` if the gateway stops first.
    pub async fn run(
        &self,
        command: Command,
        source: Source,
        received: Option<Moment>,
    ) -> Option<CommandResult> {
        let (waiter, result) = oneshot::channel();
        self.waiters.borrow_mut().push((command.id.clone(), waiter));
        self.pipeline.update(|it| it.control_mut().submit(command, source, received, clock::now()));
        result.await.ok()
    }

    /// Makes an attempt of a `set` consumer. A failure is final: control has tried until the
    /// deadline, and the same id would get the same result again.
    pub async fn attempt(&self, set: &Set, attempt: &Attempt) -> Outcome {
        let command = Command {
            id: attempt.key.clone(),
            device: set.device.clone(),
            action: Action::set(&set.point, PointValue::Number(set.value)),
            hold: set.hold,
            ttl: Some(set.ttl),
            ..Command::default()
        };
        match self.run(command, Source::Consumer, Some(attempt.received)).await {
            Some(result) if result.status == CommandStatus::Applied => {
                Outcome::Done(Some(Encoding::Json.result(&result)))
            }
            Some(result) => Outcome::Refused(format!("{}: {}", result.status, result.reason)),
            None => std::future::pending().await,
        }
    }
}
