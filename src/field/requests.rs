//! What a bus is told to send. A request goes once, or not at all: only its sender knows whether it
//! is still wanted, so nothing here repeats one, and none outlasts its time.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::Sink;
use crate::model::Uptime;
use crate::profile::{Ack, Field};

/// For each of the two queues. A point has one request at a time.
const MAX_WAITING: usize = 64;
/// After this many requests in a row a poll has a turn, so that a flood cannot stop the telemetry.
const MAX_IN_A_ROW: u32 = 6;

/// One read, write or frame that control wants on a bus. Its [`BusResponse`] goes to the sink with
/// the same ticket.
#[derive(Debug)]
pub struct BusRequest {
    pub ticket: u64,
    /// It is dropped if it has not been sent by then.
    pub send_by: Uptime,
    pub task: Task,
    /// It is part of writing a safe value, so it goes first, and even on a line that another master uses.
    pub is_urgent: bool,
}

/// What a [`BusRequest`] is to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Task {
    /// The registers of a point of the message with this id.
    Read {
        device: String,
        message: u32,
        point: String,
    },
    Write {
        device: String,
        address: u16,
        words: Vec<u16>,
    },
    /// Without an expectation it is a subscription's, and commands go first.
    Frame {
        device: String,
        id: u32,
        payload: Vec<u8>,
        expected: Option<Box<Expected>>,
    },
}

/// The acknowledgement that ends a command.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Expected {
    pub ack: Ack,
    pub field: Field,
    pub bits: u64,
    pub timeout: Duration,
}

/// Where a point stands in a device, and what stands there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Readback {
    pub field: Field,
    /// Of its registers, in the field's order, and its power of ten. `None` if it cannot be read.
    pub content: Option<(Vec<u8>, i8)>,
}

impl Readback {
    pub fn bits(&self) -> Option<u64> {
        Some(self.field.take_bits(self.content.as_ref()?.0.get(..self.field.size)?))
    }
}

/// How a [`BusRequest`] ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BusResponse {
    /// The write or the frame has been confirmed, or needs no confirmation.
    Done,
    Read(Box<Readback>),
    /// The device has applied these bits instead.
    Differs(u64),
    /// The device will not do that, so trying again is of no use.
    Refused(String),
    /// The device answered with an error.
    Failed(String),
    /// The device is silent or busy, or the line is another master's.
    Unavailable(String),
    /// Its time ran out before it was sent.
    Unsent,
}

#[derive(Default)]
struct Queues {
    /// Commands, and then subscriptions.
    waiting: [VecDeque<BusRequest>; 2],
    in_a_row: u32,
    /// The devices are to be read as at the start.
    wants_reread: bool,
    is_dirty: bool,
    waker: Option<Waker>,
}

impl Queues {
    fn wake(&mut self) {
        self.is_dirty = true;
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

/// The bounded queue of requests for one bus. Clones share it: control adds to it, and the bus's
/// protocol takes from it.
#[derive(Clone, Default)]
pub struct BusRequests(Rc<RefCell<Queues>>);

impl BusRequests {
    /// Adds a request and wakes the bus's driver. Returns false if there is no room.
    pub fn push(&self, request: BusRequest, now: Uptime) -> bool {
        let queues = &mut *self.0.borrow_mut();
        let queue = &mut queues.waiting
            [usize::from(matches!(request.task, Task::Frame { expected: None, .. }))];
        // While the port is away, nobody else clears them.
        queue.retain(|request| request.send_by > now);
        let has_room = queue.len() < MAX_WAITING;
        if has_room {
            let urgent = queue.iter().take_while(|request| request.is_urgent).count();
            queue.insert(if request.is_urgent { urgent } else { queue.len() }, request);
        }
        queues.wake();
        has_room
    }

    /// Has a polled device asked again for all that it tells only at the start, such as its models.
    /// A capture cannot be decoded without that.
    pub fn reread(&self) {
        let queues = &mut *self.0.borrow_mut();
        queues.wants_reread = true;
        queues.wake();
    }

    pub(super) fn take_reread(&self) -> bool {
        std::mem::take(&mut self.0.borrow_mut().wants_reread)
    }

    /// Completes when a request has been added since the last call.
    pub async fn added(&self) {
        std::future::poll_fn(|context| {
            let queues = &mut *self.0.borrow_mut();
            queues.waker = Some(context.waker().clone());
            if std::mem::take(&mut queues.is_dirty) { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    pub fn is_empty(&self) -> bool {
        self.0.borrow().waiting.iter().all(VecDeque::is_empty)
    }

    pub fn has_urgent(&self, now: Uptime) -> bool {
        self.0.borrow().waiting[0].iter().any(|request| request.is_urgent && request.send_by > now)
    }

    /// The next that is still in time, unless `poll_is_due` and it is the polls' turn.
    pub(super) fn take(
        &self,
        poll_is_due: bool,
        now: Uptime,
        sink: &mut dyn Sink,
    ) -> Option<BusRequest> {
        loop {
            let request = {
                let queues = &mut *self.0.borrow_mut();
                let request = queues.waiting.iter_mut().find_map(|queue| {
                    queue.pop_front_if(|_| !poll_is_due || queues.in_a_row < MAX_IN_A_ROW)
                });
                queues.in_a_row =
                    if request.is_some() { queues.in_a_row.saturating_add(1) } else { 0 };
                request?
            };
            if request.send_by > now {
                return Some(request);
            }
            sink.response(request.ticket, BusResponse::Unsent, now);
        }
    }
}
