//! One connection between two gateways, which carries requests and answers both ways, in order.
//!
//! A frame is its length (u32), its kind (u8), the number of its call (u64) and a body.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::{Buf, BufMut, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{Notify, oneshot};
use tokio::time::timeout;

use crate::clock;
use crate::model::Uptime;
use crate::net::Stream;
use crate::observe::QueueStatus;
use crate::site::encoding::encode;
use crate::site::protocol::Request;
use crate::site::raft::leadership::NodeStatus;

/// A link that has sent nothing for this long sends a ping.
const PING_AFTER: Duration = Duration::from_millis(300);
/// A peer that says nothing for this long is taken for dead.
pub const IDLE_TIMEOUT: Duration = Duration::from_millis(1500);
/// The largest frames hold a session's queue, the retained messages or a snapshot.
const MAX_FRAME_BYTES: usize = 8 << 20;
/// With more than this unsent, publishes and notes are dropped.
const CONGESTED_BYTES: usize = 1 << 20;
/// With more than this unsent, the link is closed.
const MAX_UNSENT_BYTES: usize = 2 * MAX_FRAME_BYTES;
const READ_BYTES: usize = 4096;

/// A ping's body is empty, or a request that a peer may ignore if it does not know it.
const PING: u8 = 0;
const REQUEST: u8 = 1;
const ANSWER: u8 = 2;
/// The number of a request that wants no answer.
const UNANSWERED: u64 = 0;

/// How many frames, and when the first of them came.
type Frames = Option<(usize, Uptime)>;

/// The connection to one other gateway.
///
/// [`Self::tell`] and [`Self::call`] only queue a frame. [`Self::run`] does the reading and
/// writing.
#[derive(Default)]
pub struct PeerLink {
    /// The peer's index in the site's names.
    pub peer: usize,
    /// The site's members as the peer is configured.
    pub members: Vec<String>,
    pub since: Uptime,
    /// The peer's state in the Raft groups, once it has sent that on this link.
    pub node_status: RefCell<Option<NodeStatus>>,
    /// The filters that the peer wants publishes for, once it has sent them on this link.
    pub wanted: RefCell<Option<BTreeSet<String>>>,
    unsent: RefCell<Vec<u8>>,
    /// The frames in `unsent`.
    unsent_frames: Cell<Frames>,
    /// The frames that the socket has not finished taking.
    leaving_frames: Cell<Frames>,
    /// The calls that wait for their answers, by number.
    calls: RefCell<BTreeMap<u64, oneshot::Sender<BytesMut>>>,
    last_call: Cell<u64>,
    is_closed: Cell<bool>,
    /// Notified when a frame is queued or the link is closed.
    changed: Notify,
}

/// Where the answer to a request goes.
pub struct Caller {
    pub link: Rc<PeerLink>,
    call: u64,
}

impl Caller {
    pub fn answer(&self, answer: &impl Serialize) {
        if self.call != UNANSWERED {
            self.link.push(ANSWER, self.call, &encode(answer));
        }
    }
}

impl PeerLink {
    pub fn new(peer: usize, members: Vec<String>) -> Rc<Self> {
        Rc::new(Self { peer, members, since: clock::now(), ..Self::default() })
    }

    /// Sends a request that wants no answer.
    pub fn tell(&self, request: &Request) {
        self.push(REQUEST, UNANSWERED, &encode(request));
    }

    /// Sends a request that an older peer ignores, so that a site can be upgraded one gateway at a
    /// time.
    pub fn offer(&self, request: &Request) {
        self.push(PING, UNANSWERED, &encode(request));
    }

    /// Sends a request at once, and returns a future for its answer. That is `None` if the link
    /// goes down first.
    pub fn call<T: DeserializeOwned>(
        &self,
        request: &Request,
    ) -> impl Future<Output = Option<T>> + use<T> {
        let answer = self.start_call(request);
        async { postcard::from_bytes(&answer.await.ok()?).ok() }
    }

    fn start_call(&self, request: &Request) -> oneshot::Receiver<BytesMut> {
        let (sender, answer) = oneshot::channel();
        if !self.is_closed.get() {
            self.last_call.update(|last| last + 1);
            // Callers that gave up leave nothing behind.
            self.calls.borrow_mut().retain(|_, waiting| !waiting.is_closed());
            self.calls.borrow_mut().insert(self.last_call.get(), sender);
            self.push(REQUEST, self.last_call.get(), &encode(request));
        }
        answer
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent.borrow().len()
    }

    pub fn add_to(&self, queue: &mut QueueStatus, now: Uptime) {
        for (count, since) in self.leaving_frames.get().into_iter().chain(self.unsent_frames.get())
        {
            queue.add(count, Some(now - since));
        }
    }

    pub fn is_congested(&self) -> bool {
        self.unsent_bytes() > CONGESTED_BYTES
    }

    pub fn close(&self) {
        self.is_closed.set(true);
        self.calls.take();
        self.unsent.take();
        self.changed.notify_waiters();
    }

    fn push(&self, kind: u8, call: u64, body: &[u8]) {
        if self.is_closed.get() || self.unsent_bytes() > MAX_UNSENT_BYTES {
            return self.close();
        }
        let mut unsent = self.unsent.borrow_mut();
        unsent.put_u32((size_of_val(&kind) + size_of_val(&call) + body.len()) as u32);
        unsent.put_u8(kind);
        unsent.put_u64(call);
        unsent.put_slice(body);
        let (count, since) = self.unsent_frames.get().unwrap_or_else(|| (0, clock::now()));
        self.unsent_frames.set(Some((count + 1, since)));
        self.changed.notify_waiters();
    }

    /// Reads and writes until the link fails, and returns why. `handle` gets each request.
    pub async fn run(
        self: &Rc<Self>,
        stream: Box<dyn Stream>,
        handle: &dyn Fn(Request, Caller),
    ) -> io::Error {
        let (reader, writer) = tokio::io::split(stream);
        let closed = async {
            while !self.is_closed.get() {
                self.changed.notified().await;
            }
        };
        let why = tokio::select! {
            biased;
            () = closed => io::Error::other("the link was replaced, or too much waited on it"),
            Err(error) = self.read(reader, handle) => error,
            Err(error) = self.write(writer) => error,
        };
        self.close();
        why
    }

    async fn read(
        self: &Rc<Self>,
        mut reader: impl AsyncRead + Unpin,
        handle: &dyn Fn(Request, Caller),
    ) -> io::Result<()> {
        let (mut input, mut buffer) = (BytesMut::new(), [0; READ_BYTES]);
        loop {
            let read = timeout(IDLE_TIMEOUT, reader.read(&mut buffer)).await;
            match read.map_err(|_| io::Error::other("it has gone silent"))? {
                Ok(count @ 1..) => input.extend_from_slice(&buffer[..count]),
                Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error),
                // TLS reports an end without `close_notify` as an unexpected one.
                Ok(0) | Err(_) => return Err(io::Error::other("it has closed the link")),
            }
            while let Some(length) = input.first_chunk().map(|it| u32::from_be_bytes(*it) as usize)
            {
                if length > MAX_FRAME_BYTES {
                    return Err(io::Error::other("it has sent a frame that is too large"));
                }
                if input.len() < 4 + length {
                    break;
                }
                let frame = input.split_to(4 + length).split_off(4);
                self.dispatch(frame, handle)
                    .ok_or_else(|| io::Error::other("it has sent a malformed frame"))?;
            }
            if input.is_empty() {
                input = BytesMut::new();
            }
            tokio::task::yield_now().await;
        }
    }

    fn dispatch(
        self: &Rc<Self>,
        mut frame: BytesMut,
        handle: &dyn Fn(Request, Caller),
    ) -> Option<()> {
        match (frame.try_get_u8().ok()?, frame.try_get_u64().ok()?) {
            (PING, _) => {
                if let Ok(request) = postcard::from_bytes(&frame) {
                    handle(request, Caller { link: self.clone(), call: UNANSWERED });
                }
            }
            (REQUEST, call) => {
                handle(postcard::from_bytes(&frame).ok()?, Caller { link: self.clone(), call })
            }
            (ANSWER, call) => drop(self.calls.borrow_mut().remove(&call).map(|it| it.send(frame))),
            _ => return None,
        }
        Some(())
    }

    #[expect(clippy::disallowed_methods, reason = "TLS holds bytes back until it is flushed")]
    async fn write(&self, mut writer: impl AsyncWrite + Unpin) -> io::Result<()> {
        loop {
            let bytes = self.unsent.take();
            self.leaving_frames.set(self.unsent_frames.take());
            if !bytes.is_empty() {
                writer.write_all(&bytes).await?;
                writer.flush().await?;
            } else if timeout(PING_AFTER, self.changed.notified()).await.is_err() {
                self.push(PING, UNANSWERED, &[]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn frames_count_as_waiting_until_the_socket_has_taken_them() {
        let link = PeerLink::new(1, Vec::new());
        let figures = |now| {
            let mut queue = QueueStatus::default();
            link.add_to(&mut queue, now);
            queue.figures()
        };
        let (socket, mut peer) = tokio::io::duplex(100);
        let mut writing = Box::pin(link.write(socket));
        link.push(REQUEST, UNANSWERED, &[0; 100]);
        let first_came = link.unsent_frames.get().unwrap().1;
        assert!(writing.as_mut().now_or_never().is_none());
        link.push(REQUEST, UNANSWERED, &[]);
        link.push(REQUEST, UNANSWERED, &[]);
        let now = first_came + Duration::from_secs(2);
        assert_eq!(figures(now), (3, 0, 2.0));

        peer.read_exact(&mut [0; 100]).await.unwrap();
        assert!(writing.as_mut().now_or_never().is_none());
        assert_eq!(figures(now), (0, 0, 0.0));
    }
}
