//! Commands to devices, and the topics that devices subscribe to.
//!
//! A commanded value is a lease. The lease is stored before the device is written, the value is
//! refreshed while it is held, and the device gets its safe value back when the hold ends. Start at
//! [`Control`].
//!
//! | File | Job |
//! |---|---|
//! | `admission` | Validates a command, and queues it at its point |
//! | `transaction` | Sets several points, all or none, and releases holds |
//! | `parts` | Keeps the writes of a mode together, and orders their way back |
//! | `schedule` | Stores schedules, and starts and ends their slots |
//! | `set_point` | Decides what one writable point is given next |
//! | `write_sequence` | Writes one value: read, write, read back |
//! | `lease` | What is stored for a point |
//! | `stored_value` | A point's value as the journal holds it |
//! | `claims` | Which gateway of a site owns a shared point |
//! | `recovery` | Leases that a start finds, or whose device has moved |
//! | `transfer` | Moves the open leases to another data folder |
//! | `audit`, `wording` | Every command and its result, and the words for them |
//! | `device_subscriptions` | Passes the payloads of a topic to a device |
//! | `context` | The state that all points share |
//! | `store`, `mirror` | The journal, and a second copy of the open leases |
//! | `status` | What `ampgate status` and `ampgate audit` print |

mod admission;
mod audit;
mod claims;
mod context;
mod device_subscriptions;
mod lease;
mod mirror;
mod parts;
mod recovery;
mod schedule;
mod set_point;
mod status;
mod store;
mod stored_value;
#[cfg(test)]
mod tests;
mod transaction;
mod transfer;
mod wording;
mod write_sequence;

use std::collections::VecDeque;

use audit::AuditTrail;
pub use audit::Notice;
use context::Context;
use lease::Place;
pub use mirror::is_fallback_current;
use recovery::Orphan;
pub use recovery::{PortFile, PortFiles};
pub use schedule::Obstacle;
use schedule::Schedules;
use set_point::{Closed, SetPoint};
pub use status::{AuditLine, ControlStatus, ScheduleStatus, SlotStatus};
pub use store::Done;
use transaction::Transaction;
pub use transfer::move_leases;

use crate::config::{Config, Writable};
use crate::field::requests::{BusRequest, BusResponse};
use crate::model::{Action, Command, Moment, RunId, Uptime, earliest};
use crate::observe::{Throttle, printable};
use crate::storage::Job;
use crate::wire::command::{Encoding, Malformed};

/// The most commands that may wait for the next poll, or after a start for the journal to be read.
const MAX_INBOX: usize = 1024;
/// The most schedules that wait, there or for the disk. Each can be large.
const MAX_WAITING_SCHEDULES: usize = 16;

/// Where a command came from. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Source {
    Uplink = 0,
    UplinkJson = 1,
    Site = 2,
    SiteJson = 3,
    /// `ampgate set`.
    Socket = 4,
    Consumer = 5,
    /// No command: the gateway acted on its own.
    Gateway = 6,
    HomeAssistant = 7,
}

impl Source {
    /// Whether the command came through the uplink.
    pub fn is_upstream(self) -> bool {
        matches!(self, Self::Uplink | Self::UplinkJson)
    }

    /// The encoding of commands from this source, and of their results.
    pub fn encoding(self) -> Encoding {
        if matches!(self, Self::UplinkJson | Self::SiteJson | Self::HomeAssistant) {
            Encoding::Json
        } else {
            Encoding::Protobuf
        }
    }
}

/// A command that has arrived and has not been validated yet.
struct Request {
    command: Command,
    source: Source,
    /// A `ttl` counts from here.
    received: Moment,
    /// It came as a retained MQTT message, which is rejected.
    is_retained: bool,
    /// Why the payload could not be read. The command then has only its id.
    parse_error: Option<String>,
}

/// What [`Control::poll`] asks its caller to do.
pub enum Output<D> {
    /// Run this job, and pass its result to [`Control::handle_done`].
    Disk(Job<D>),
    /// Give this request to the named bus, and its response to [`Control::handle_response`].
    BusRequest(String, BusRequest),
    /// Tell the site, Home Assistant and local callers how a command ended.
    Notice(Notice),
}

/// Carries out commands, and sees to it that no commanded value outlives its hold.
///
/// It does no I/O and reads no clock. Its owner drives it in a loop:
///
/// 1. Pass in what has happened: commands with [`Self::receive`] or [`Self::submit`], payloads for
///    devices with [`Self::forward`], and responses of the buses and the disk with the `handle_`
///    methods.
/// 2. Call [`Self::poll`] until it returns `None`, and carry out each [`Output`].
/// 3. In a site, send what [`Self::poll_claims`] returns to the other gateways.
/// 4. When the uplink is free, publish [`Self::next_result`], and call [`Self::confirm_result`] on
///    its acknowledgement.
/// 5. Sleep until [`Self::deadline`] or the next event.
///
/// To shut down, call [`Self::stop`] and go on driving it until [`Self::has_released_leases`] and
/// [`Self::is_saved`] are true.
pub struct Control {
    cx: Context,
    set_points: Vec<SetPoint>,
    /// Oldest first.
    transactions: Vec<Transaction>,
    schedules: Schedules,
    /// Every point that the profiles can write, whether or not the configuration allows it. A lease
    /// on a point that is no longer allowed still has to be undone.
    all_settings: Vec<Writable>,
    /// Leases of points that no device has. They wait for a configuration in which one does.
    orphans: Vec<Orphan>,
    subscriptions: device_subscriptions::DeviceSubscriptions,
    inbox: VecDeque<Request>,
    /// The leases could not be read, so every point has been treated as if it had one.
    has_assumed_leases: bool,
    is_stopping: bool,
    /// Something has happened since the last poll that returned `None`.
    dirty: bool,
    deadline: Option<Uptime>,
    repeats: u64,
    malformed: u64,
    dropped: u64,
    log_limit: Throttle,
}

impl Control {
    /// Starts with no leases known. The first poll asks the disk for them.
    pub fn new(config: &Config, run: RunId, clock: Moment, now: Uptime) -> Self {
        let mut control = Self {
            cx: Context::new(config, AuditTrail::new(run), clock, now),
            set_points: Vec::new(),
            transactions: Vec::new(),
            schedules: Schedules::new(run),
            all_settings: Vec::new(),
            orphans: Vec::new(),
            subscriptions: device_subscriptions::DeviceSubscriptions::default(),
            inbox: VecDeque::new(),
            has_assumed_leases: false,
            is_stopping: false,
            dirty: true,
            deadline: None,
            repeats: 0,
            malformed: 0,
            dropped: 0,
            log_limit: Throttle::default(),
        };
        control.configure(config, now);
        control
    }

    /// Makes a `Control` that only undoes the stored leases. `config` is a fallback, which does not
    /// say whether the gateway has an uplink, so the results are kept in case it has.
    pub fn for_undoing(config: &Config, run: RunId, clock: Moment, now: Uptime) -> Self {
        let mut control = Self::new(config, run, clock, now);
        control.cx.audit.has_uplink = true;
        control.stop(now);
        control
    }

    /// Applies a new configuration. A point that is no longer writable gets its safe value.
    pub fn configure(&mut self, config: &Config, now: Uptime) {
        self.wake(now);
        self.cx.audit.has_uplink = config.uplink.is_some();
        self.cx.store.set_fallback(&config.fallback);
        self.subscriptions.configure(config);
        let reachable = config.devices_on_buses().filter(|(bus, _)| !bus.listen_only);
        let settings = reachable.flat_map(|(bus, device)| {
            device.profile.settings.iter().map(|setting| Writable::new(bus, device, setting))
        });
        self.all_settings = settings.collect();
        // A point that has left the configuration is not written again, because its bus may now
        // carry another device. Its lease becomes an orphan.
        let is_cut_off = |SetPoint { target, .. }: &mut SetPoint| {
            let is_it = |it: &Writable| {
                it.bus == target.bus
                    && Place::of(it) == Place::of(target)
                    && it.is_written_like(target)
            };
            !self.all_settings.iter().any(is_it)
        };
        for set_point in self.set_points.extract_if(.., is_cut_off) {
            let record = set_point.abandon(&mut self.cx);
            if record.lease.is_some() {
                self.orphans.push(Orphan::new(record.key(), record));
            }
        }
        for set_point in &mut self.set_points {
            set_point.closed = Some(Closed::NotWritable);
        }
        let devices = if self.is_stopping { &[][..] } else { &config.devices };
        let listed = devices.iter().flat_map(|device| &device.writable);
        for target in listed.flat_map(Writable::with_parts) {
            let (device, point) = (&target.device, &target.setting.point.name);
            if let Some(set_point) =
                self.set_points.iter_mut().find(|it| it.target.is(device, point))
            {
                set_point.retarget(target.clone(), &mut self.cx);
            } else {
                self.set_points.push(SetPoint::new(target.clone(), &self.cx));
            }
        }
        self.place_orphans(&PortFiles::new());
        self.schedules.retry_at_once();
    }

    /// The topics that devices subscribe to.
    pub fn subscribed_topics(&self) -> impl Iterator<Item = &str> {
        self.subscriptions.topics()
    }

    /// Queues a payload for the devices that subscribe to its topic.
    pub fn forward(&mut self, topic: &str, payload: &[u8], now: Uptime) {
        self.wake(now);
        self.subscriptions.forward(topic, payload, now);
    }

    /// Takes a payload that was published on a command topic.
    pub fn receive(&mut self, payload: &[u8], source: Source, is_retained: bool, now: Uptime) {
        self.receive_command(source.encoding().command(payload), source, is_retained, now);
    }

    /// Takes a command that another part of the gateway has already read from an MQTT message.
    /// A malformed one is rejected under its id, or only counted if it has none.
    pub fn receive_command(
        &mut self,
        command: Result<Command, Malformed>,
        source: Source,
        is_retained: bool,
        now: Uptime,
    ) {
        self.wake(now);
        let (command, parse_error) = match command {
            Ok(command) => (command, None),
            Err(Malformed { id: Some(id), why }) => {
                (Command { id, ..Command::default() }, Some(why))
            }
            Err(Malformed { why, .. }) => return self.ignore(&why, now),
        };
        let is_schedule = |command: &Command| matches!(command.action, Action::Schedule(_));
        let schedules = self.inbox.iter().filter(|request| is_schedule(&request.command));
        if self.inbox.len() >= MAX_INBOX
            || is_schedule(&command) && schedules.count() >= MAX_WAITING_SCHEDULES
        {
            self.dropped += 1;
            return;
        }
        let received = self.cx.clock;
        self.inbox.push_back(Request { command, source, received, is_retained, parse_error });
    }

    /// Counts a command that cannot be answered.
    pub fn ignore(&mut self, why: &str, now: Uptime) {
        self.malformed += 1;
        if self.log_limit.allows(now) {
            log::warn!("a command is ignored, because {}", printable(why));
        }
    }

    /// Takes a command from the admin socket or a consumer. These callers wait for the result and
    /// are few, so the bound on the inbox does not apply. The `ttl` counts from `received`, or from
    /// now.
    pub fn submit(
        &mut self,
        command: Command,
        source: Source,
        received: Option<Moment>,
        now: Uptime,
    ) {
        self.wake(now);
        let received = received.unwrap_or(self.cx.clock);
        self.inbox.push_back(Request {
            command,
            source,
            received,
            is_retained: false,
            parse_error: None,
        });
    }

    /// Takes a bus's response to the request with this ticket.
    pub fn handle_response(&mut self, ticket: u64, response: BusResponse, now: Uptime) {
        self.wake(now);
        match self.set_points.iter_mut().find(|set_point| set_point.awaits(ticket)) {
            Some(set_point) => set_point.handle_response(response, &mut self.cx),
            None => self.subscriptions.handle_response(ticket, &response),
        }
    }

    /// Takes the result of an [`Output::Disk`] job.
    pub fn handle_done(&mut self, done: Done, now: Uptime) {
        self.wake(now);
        if let Some(recovered) = self.cx.store.handle_done(done, now) {
            self.adopt(recovered);
        }
    }

    /// Notes that the connection to another gateway has come up or gone down. `peer` is its index
    /// in the site's names.
    pub fn handle_link(&mut self, peer: usize, is_up: bool, now: Uptime) {
        self.wake(now);
        self.cx.claims.handle_link(peer, is_up);
    }

    /// Takes what another gateway's [`Self::poll_claims`] returned.
    pub fn handle_claims(&mut self, peer: usize, claims: &[u8], now: Uptime) {
        self.wake(now);
        self.cx.claims.handle_list(peer, claims, &mut self.cx.store.journal, now);
    }

    /// Returns the claims to send to every connected gateway, if they have changed. Call it after
    /// [`Self::poll`].
    pub fn poll_claims(&mut self, now: Uptime) -> Option<Vec<u8>> {
        // Repeating another gateway's claim lets it write, so our own write must have ended.
        if self.set_points.iter().any(|set_point| set_point.is_superseded(&self.cx)) {
            return None;
        }
        self.cx.claims.poll_list(&self.cx.store, now)
    }

    /// Does the work that is due, and returns the next thing for the caller to do. Call it until it
    /// returns `None`. `clock` is the calendar's reading at `now`.
    pub fn poll<D: From<Done>>(&mut self, clock: Moment, now: Uptime) -> Option<Output<D>> {
        // A clock that has been set or has stepped moves the slots.
        self.dirty |= clock != self.cx.clock.at(now) && !self.schedules.is_empty();
        self.cx.clock = clock;
        self.cx.now = now;
        if !self.dirty && self.deadline.is_none_or(|deadline| deadline > now) {
            return None;
        }
        if self.cx.store.are_leases_lost(now) {
            self.assume_leases();
        }
        if self.cx.store.is_loaded || self.cx.store.is_out(now) {
            while let Some(request) = self.inbox.pop_front() {
                self.admit(&request);
            }
        }
        self.poll_points();
        self.set_points.retain(|set_point| {
            set_point.closed != Some(Closed::NotWritable) || !set_point.is_idle()
        });
        self.subscriptions.poll(&mut self.cx);
        let Context { store, claims, audit, bus_requests, .. } = &mut self.cx;
        let output =
            (bus_requests.pop_front().map(|(bus, request)| Output::BusRequest(bus, request)))
                .or_else(|| store.poll_job(now).map(Output::Disk))
                .or_else(|| audit.poll_notice(store, now).map(Output::Notice));
        self.dirty = output.is_some();
        let of_set_points = self.set_points.iter().map(|set_point| set_point.deadline(now));
        let of_transactions = self.transactions.iter().map(|it| it.deadline(now));
        self.deadline = earliest(of_set_points.chain(of_transactions).chain([
            self.schedules.deadline(clock, now),
            store.deadline(now),
            claims.deadline(now),
            self.subscriptions.deadline(),
        ]));
        output
    }

    /// Lets the transactions, the schedules and the set-points act on each other until all wait.
    /// The schedules come before the set-points, so a slot takes a hold over before it ends.
    fn poll_points(&mut self) {
        loop {
            self.poll_transactions();
            self.poll_schedules();
            self.end_holds();
            self.order_reverts();
            self.set_points.iter_mut().for_each(|set_point| set_point.poll(&mut self.cx));
            if !std::mem::take(&mut self.cx.has_progressed) {
                return;
            }
        }
    }

    /// The index of a point's set-point, which may be closed or a part.
    fn position(&self, device: &str, point: &str) -> Option<usize> {
        self.set_points.iter().position(|set_point| set_point.target.is(device, point))
    }

    fn set_point(&self, device: &str, point: &str) -> Option<&SetPoint> {
        self.position(device, point).map(|at| &self.set_points[at])
    }

    /// When to poll again if nothing else happens.
    pub fn deadline(&self) -> Option<Uptime> {
        self.deadline
    }

    /// The next result for upstream. [`Self::confirm_result`] must follow before another.
    pub fn next_result(&mut self, now: Uptime) -> Option<Notice> {
        self.cx.audit.next_unacked(&self.cx.store, now)
    }

    /// Notes that upstream has acknowledged the result from [`Self::next_result`].
    pub fn confirm_result(&mut self, now: Uptime) {
        self.wake(now);
        self.cx.audit.confirm(&mut self.cx.store.journal);
    }

    /// Ends every hold, and takes no more commands.
    pub fn stop(&mut self, now: Uptime) {
        self.wake(now);
        self.is_stopping = true;
        self.schedules.save_progress(&mut self.cx);
        self.set_points.iter_mut().for_each(|set_point| set_point.stop(now));
    }

    /// Whether each point that takes no commands is back at its safe value, and that has been
    /// reported.
    pub fn has_released_leases(&self) -> bool {
        let knows_its_leases = self.cx.store.knows_leases() || self.has_assumed_leases;
        let is_reported = !self.dirty && !self.cx.audit.has_unreported();
        knows_its_leases
            && is_reported
            && self.set_points.iter().all(|it| it.closed.is_none() || it.is_idle())
    }

    /// Whether all is on the disk, or the disk has failed and waiting has no use.
    pub fn is_saved(&self) -> bool {
        !self.dirty && self.cx.store.is_settled(self.cx.now)
    }

    /// Why commands are being rejected, for the status page.
    pub fn fault(&self) -> Option<String> {
        let is_out = !self.set_points.is_empty() && self.cx.store.is_out(self.cx.now);
        is_out.then(|| "leases cannot be stored, so commands are rejected".to_owned())
    }

    /// Advances the clocks, and makes the next poll look at everything.
    fn wake(&mut self, now: Uptime) {
        self.cx.clock = self.cx.clock.at(now);
        self.cx.now = now;
        self.dirty = true;
    }
}
