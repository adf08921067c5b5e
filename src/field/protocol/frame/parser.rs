//! Splits a stream into the frames of a [`Format`].

use super::format::{Format, Head, Item, Search};
use crate::field::Fault;

/// The next thing that the parser has found in the stream.
pub enum Found<'a> {
    Frame {
        head: Head,
        payload: &'a [u8],
        /// As it was on the line.
        whole: &'a [u8],
    },
    /// An echo, or another master's.
    Request(&'a [u8]),
    Fault(Fault),
}

/// `push` bytes, and call `next` until it returns `None`.
pub struct Parser {
    format: Box<dyn Format>,
    requests: Vec<Vec<u8>>,
    /// Never more than one frame beyond the last piece that was pushed.
    buffer: Vec<u8>,
    used: usize,
    searched: usize,
    /// How many of the unused bytes had come before the last silence.
    before_pause: usize,
    /// The index of a request whose bytes are a frame like any other for now.
    overlooked: Option<usize>,
    payload: Vec<u8>,
    is_idle: bool,
    is_in_step: bool,
}

impl Parser {
    /// It knows `requests` by their bytes.
    pub fn new(format: Box<dyn Format>, requests: Vec<Vec<u8>>) -> Self {
        Self {
            format,
            requests,
            buffer: Vec::new(),
            used: 0,
            searched: 0,
            before_pause: 0,
            overlooked: None,
            payload: Vec::new(),
            is_idle: false,
            is_in_step: false,
        }
    }

    pub fn format(&self) -> &dyn Format {
        self.format.as_ref()
    }

    pub fn requests(&self) -> &[Vec<u8>] {
        &self.requests
    }

    pub fn clear(&mut self) {
        (self.used, self.searched, self.is_in_step) = (self.buffer.len(), 0, false);
        (self.before_pause, self.overlooked) = (0, None);
    }

    pub fn is_empty(&self) -> bool {
        self.used == self.buffer.len()
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.used));
        self.buffer.extend_from_slice(bytes);
        self.is_idle = false;
    }

    /// Nothing has come for a while.
    pub fn handle_idle(&mut self) {
        (self.is_idle, self.before_pause) = (true, self.buffer.len() - self.used);
    }

    /// Until the next call, bytes like those of the request with this index are no request.
    pub fn overlook(&mut self, request: Option<usize>) {
        self.overlooked = request;
    }

    /// A request has gone out on a silent line, so the next byte is a frame's first.
    pub fn expect_reply(&mut self) {
        self.is_in_step |= self.is_empty();
    }

    /// `believable` is given a header's id and payload length.
    pub fn next(&mut self, believable: impl Fn(u32, usize) -> bool) -> Option<Found<'_>> {
        loop {
            let start = self.used;
            let (item, mut size) = self.find(&believable)?;
            // A frame that was cut may have taken the next one with it, which began after a silence.
            if item.fault(size).is_some() && (1..size).contains(&self.before_pause) {
                size = self.before_pause;
            } else {
                self.is_in_step = true;
            }
            (self.used, self.searched) = (start + size, 0);
            self.before_pause = self.before_pause.saturating_sub(size);
            if let Some(fault) = item.fault(size) {
                return Some(Found::Fault(fault));
            }
            match item {
                Item::Frame(head) => {
                    let whole = &self.buffer[start..self.used];
                    return Some(Found::Frame { head, payload: &self.payload, whole });
                }
                Item::Request => return Some(Found::Request(&self.buffer[start..self.used])),
                _ => {}
            }
        }
    }

    fn find(&mut self, believable: &dyn Fn(u32, usize) -> bool) -> Option<(Item, usize)> {
        let bytes = &self.buffer[self.used..];
        let overlooked = self.overlooked.map(|index| &self.requests[index]);
        let mut requests = self.requests.iter().filter(|&request| Some(request) != overlooked);
        if let Some(request) = requests.clone().find(|request| bytes.starts_with(request)) {
            return Some((Item::Request, request.len()));
        }
        let may_be_request = requests.any(|request| request.starts_with(bytes));
        if bytes.is_empty() || (may_be_request && !self.is_idle) {
            return None;
        }
        self.payload.clear();
        self.format.find(&mut Search {
            bytes,
            requests: &self.requests,
            is_idle: self.is_idle,
            is_in_step: self.is_in_step,
            believable,
            searched: &mut self.searched,
            payload: &mut self.payload,
        })
    }
}
