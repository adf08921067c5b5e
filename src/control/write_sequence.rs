//! Writes one value to one device, once: read, feed the watchdog, write, read back.

use std::time::Duration;

use rust_decimal::Decimal;

use super::context::Context;
use crate::config::Writable;
use crate::field::requests::{BusResponse, Expected, Readback, Task};
use crate::model::Uptime;
use crate::profile::{Setting, Watchdog, WriteMethod};

/// How long a request may wait for its bus.
const BUS_TIMEOUT: Duration = Duration::from_secs(5);
/// Allows for a slow line. A request that has no response this long after the device's timeout was
/// lost with its port.
const RESPONSE_MARGIN: Duration = Duration::from_secs(3);

/// What a sequence is to write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    Value(Decimal),
    /// The raw bits that the device held before, which need not be a valid value.
    Bits(u64),
}

impl Default for Goal {
    fn default() -> Self {
        Self::Bits(0)
    }
}

/// Why a sequence did not write its value.
pub enum WriteError {
    /// The bus or the device is busy or silent. The write is retried until its deadline.
    Unavailable(String),
    /// The write went wrong, or did not read back. A command is retried a few times.
    Failed(String),
    /// The value cannot be written, so a command is not retried.
    Refused(String),
}

impl WriteError {
    pub fn reason(&self) -> &str {
        let (Self::Unavailable(why) | Self::Failed(why) | Self::Refused(why)) = self;
        why
    }
}

/// Where a sequence stands after a step.
pub enum Progress {
    /// A request is on the bus.
    Waiting,
    /// The bits to write are known. Call [`WriteSequence::write`], or drop the sequence.
    Prepared,
    /// The device holds the value.
    Done,
    Failed(WriteError),
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Reading,
    Prepared,
    Feeding,
    /// The register is read again, because another point has written to it since the first read.
    Rereading,
    Writing,
    Verifying,
}

/// One attempt to write one value.
///
/// [`Self::start`] reads the device, and [`Self::handle_response`] takes each response of the bus.
/// The sequence pauses at [`Progress::Prepared`], so that its owner can store a lease before it
/// calls [`Self::write`].
#[derive(Default)]
pub struct WriteSequence {
    pub goal: Goal,
    /// Nothing is written after this.
    deadline: Option<Uptime>,
    /// It ends a commanded value, which must not wait for another master to leave.
    is_urgent: bool,
    stage: Stage,
    /// The ticket of the request that is on the bus, and when its response is overdue.
    ticket: Option<(u64, Uptime)>,
    /// The write that has been prepared and not yet requested.
    write: Option<Task>,
    /// The ticket of the read that gave `write` the other bits of its registers.
    read_ticket: u64,
    /// The raw bits to write.
    pub bits: u64,
    /// The device's own scale factor for the point, as a power of ten.
    pub exponent: i8,
    /// What the device holds, if it can be read.
    pub bits_before: Option<u64>,
}

impl WriteSequence {
    /// Starts by reading the register. A value that is sent as a frame is prepared at once, and
    /// so is a mode, which has nothing of its own to write.
    pub fn start(
        goal: Goal,
        deadline: Option<Uptime>,
        is_urgent: bool,
        target: &Writable,
        cx: &mut Context,
    ) -> (Self, Progress) {
        let mut sequence = Self { goal, deadline, is_urgent, ..Self::default() };
        if let (WriteMethod::Mode, Goal::Value(mode)) = (&target.setting.method, goal) {
            sequence.bits = target.setting.to_bits(mode, 0).unwrap_or_default();
        }
        if target.setting.is_mode() {
            return (sequence, Progress::Prepared);
        }
        let WriteMethod::Frame { id, data, ack } = &target.setting.method else {
            sequence.read(Stage::Reading, target, cx);
            return (sequence, Progress::Waiting);
        };
        let progress = sequence.prepare(&target.setting, |bits| {
            let (field, mut payload) = (target.setting.field.clone(), data.clone());
            field.put_bits(bits, &mut payload[field.byte..field.byte + field.size]);
            let expected = Expected { ack: *ack, field, bits, timeout: target.timeout };
            Task::Frame {
                device: target.device.clone(),
                id: *id,
                payload,
                expected: Some(Box::new(expected)),
            }
        });
        (sequence, progress)
    }

    /// Starts a sequence that only feeds the watchdog.
    pub fn feeding(
        watchdog: Watchdog,
        deadline: Uptime,
        target: &Writable,
        cx: &mut Context,
    ) -> Self {
        let mut sequence = Self { deadline: Some(deadline), ..Self::default() };
        sequence.feed(watchdog, target, cx);
        sequence
    }

    /// Whether the write may have reached the device, so that the sequence must run to its end.
    pub fn is_committed(&self) -> bool {
        matches!(self.stage, Stage::Writing | Stage::Verifying)
    }

    /// Whether the device has acknowledged the write, which is then read back.
    pub fn is_verifying(&self) -> bool {
        self.stage == Stage::Verifying
    }

    pub fn awaits(&self, ticket: u64) -> bool {
        self.ticket.is_some_and(|(own, _)| own == ticket)
    }

    pub fn response_deadline(&self) -> Option<Uptime> {
        self.ticket.map(|(_, due)| due)
    }

    /// Writes the prepared value, after feeding `watchdog` if there is one.
    pub fn write(&mut self, watchdog: Option<Watchdog>, target: &Writable, cx: &mut Context) {
        if let Some(watchdog) = watchdog {
            self.feed(watchdog, target, cx);
        } else if let Some(task) = self.write.take() {
            // Stale bits would undo the other point's write, and that may be its safe value.
            if cx.was_written_since(self.read_ticket, &task) {
                self.read(Stage::Rereading, target, cx);
            } else {
                self.request(Stage::Writing, task, target, cx);
            }
        }
    }

    /// Takes the response to the request that is on the bus, and makes the next request.
    pub fn handle_response(
        &mut self,
        response: BusResponse,
        target: &Writable,
        cx: &mut Context,
    ) -> Progress {
        self.ticket = None;
        let error = match (self.stage, response) {
            (Stage::Reading, BusResponse::Read(reading)) => {
                return self.prepare_registers(*reading, target);
            }
            (Stage::Rereading, BusResponse::Read(reading)) => {
                let progress = self.prepare_registers(*reading, target);
                let Progress::Prepared = progress else { return progress };
                self.write(None, target, cx);
                return Progress::Waiting;
            }
            (Stage::Feeding, BusResponse::Done) if self.write.is_some() => {
                self.write(None, target, cx);
                return Progress::Waiting;
            }
            (Stage::Writing, BusResponse::Done) if self.bits_before.is_some() => {
                self.read(Stage::Verifying, target, cx);
                return Progress::Waiting;
            }
            (_, BusResponse::Done) => return Progress::Done,
            (_, BusResponse::Read(reading)) => match reading.bits() {
                Some(bits) if bits == self.bits => return Progress::Done,
                Some(bits) => self.differs(bits, &target.setting),
                None => WriteError::Failed("it cannot be read back".into()),
            },
            (_, BusResponse::Differs(bits)) => self.differs(bits, &target.setting),
            (_, BusResponse::Refused(why)) => WriteError::Refused(why),
            (_, BusResponse::Failed(why)) => WriteError::Failed(why),
            (_, BusResponse::Unavailable(why)) => WriteError::Unavailable(why),
            (_, BusResponse::Unsent) => WriteError::Unavailable(format!(
                "the bus {:?} is not free, or not there",
                target.bus
            )),
        };
        Progress::Failed(error)
    }

    /// What the device held before, if that is a value which can be written back.
    pub fn value_before(&self, setting: &Setting) -> Option<Decimal> {
        let value = setting.to_value(self.bits_before?, self.exponent)?;
        (setting.to_bits(value, self.exponent) == self.bits_before).then_some(value)
    }

    fn differs(&self, bits: u64, setting: &Setting) -> WriteError {
        let held = setting.to_value(bits, self.exponent).map(|value| setting.show(value));
        WriteError::Failed(format!(
            "the device holds {} instead",
            held.unwrap_or("no value".into())
        ))
    }

    fn prepare_registers(&mut self, reading: Readback, target: &Writable) -> Progress {
        self.bits_before = reading.bits();
        let Readback { field, content } = reading;
        let fills_its_registers = field.bits as usize == 16 * field.registers.len();
        if content.is_none() && (!fills_its_registers || field.exponent.is_some()) {
            return Progress::Failed(WriteError::Refused(
                "the device does not let it be read".into(),
            ));
        }
        let (mut bytes, exponent) = content.unwrap_or((vec![0; 2 * field.registers.len()], 0));
        self.exponent = exponent;
        self.prepare(&target.setting, |bits| {
            field.put_bits(bits, &mut bytes[..field.size]);
            let words = bytes.as_chunks().0.iter().copied().map(u16::from_be_bytes);
            let mut words: Vec<_> =
                field.registers.iter().map(|it| it.address).zip(words).collect();
            words.sort_unstable();
            let address = words.first().map_or(0, |&(address, _)| address);
            let words = words.into_iter().map(|(_, word)| word).collect();
            Task::Write { device: target.device.clone(), address, words }
        })
    }

    fn prepare(&mut self, setting: &Setting, task: impl FnOnce(u64) -> Task) -> Progress {
        self.bits = match self.goal {
            Goal::Bits(bits) => bits,
            Goal::Value(value) => {
                let Some(bits) = setting.to_bits(value, self.exponent) else {
                    let why = format!("the device cannot hold {} exactly", setting.show(value));
                    return Progress::Failed(WriteError::Refused(why));
                };
                bits
            }
        };
        self.stage = Stage::Prepared;
        self.write = Some(task(self.bits));
        Progress::Prepared
    }

    fn read(&mut self, stage: Stage, target: &Writable, cx: &mut Context) {
        if let WriteMethod::Registers { message } = target.setting.method {
            let (device, point) = (target.device.clone(), target.setting.point.name.clone());
            self.request(stage, Task::Read { device, message, point }, target, cx);
            self.read_ticket = self.ticket.map_or(0, |(ticket, _)| ticket);
        }
    }

    fn feed(&mut self, watchdog: Watchdog, target: &Writable, cx: &mut Context) {
        let (address, words) = (watchdog.register, vec![watchdog.value]);
        let task = Task::Write { device: target.device.clone(), address, words };
        self.request(Stage::Feeding, task, target, cx);
    }

    fn request(&mut self, stage: Stage, task: Task, target: &Writable, cx: &mut Context) {
        let mut send_by = cx.now + BUS_TIMEOUT;
        // A value that has been written is read back even after the deadline.
        if let Some(deadline) = self.deadline
            && stage != Stage::Verifying
        {
            send_by = send_by.min(deadline);
        }
        let ticket = cx.request(&target.bus, task, send_by, self.is_urgent);
        self.stage = stage;
        self.ticket = Some((ticket, send_by + target.timeout + RESPONSE_MARGIN));
    }
}
