//! Counts the uplink's bytes, and keeps them within `uplink.budget`.
//!
//! The *pace* is what may have been spent by now: a head start, and then an even rise to
//! [`PACED_SHARE`](config::Budget::PACED_SHARE) at the month's end. The further the count is ahead of
//! it, the more is held, as [`BudgetState`] lists. What the pace does not hold has a `quota`. Together
//! those rise more slowly than the pace, so the count cannot run away from it.
//!
//! | File | Job |
//! |---|---|
//! | `month` | The count, and the calendar that ends it |
//! | `publishes`, `link` | What may be sent, and when there may be a connection |
//! | `quota`, `chatter` | The limits on alarms and on tries to connect |
//! | `store` | Keeps all this across restarts |

mod chatter;
mod link;
mod month;
mod publishes;
mod quota;
pub mod store;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config;
use crate::model::{Moment, Uptime};
use chatter::Chatter;
use link::Link;
use month::Month;
use quota::Spent;

/// The share of the budget that may be spent at the start of a month.
const HEAD_START: f64 = 1.0 / 30.0;
// The count's distance from the pace, in shares of the budget, beyond which something is held.
/// The backlog stops short of the pace, so that it never delays fresh data.
const BACKLOG_LIMIT: f64 = -0.005;
const FRESH_LIMIT: f64 = 0.01;
const LINK_LIMIT: f64 = 0.04;
/// This far behind the pace, there is no need to save.
const AMPLE_ROOM: f64 = -0.02;
/// A job's output may always have this share of the budget, while the month has it.
const LEAST_JOB_SHARE: f64 = 0.002;
/// How often the pace is looked at when nothing else happens.
const TICK: Duration = Duration::from_mins(1);

/// What the budget holds back. Each state also holds what the one before it does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BudgetState {
    /// At most the backlog waits.
    #[default]
    OnPace,
    /// Fresh data goes less often, and an alarm that chatters joins the backlog. This lasts until the
    /// backlog has gone, because larger publishes are what pays for it.
    Stretching,
    /// Fresh data waits too.
    Holding,
    /// The link is closed, except for new alarms and a rare check-in. This lasts until the pace has
    /// caught up.
    Suspended,
}

/// The month's use of the link. This is printed as JSON.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct BudgetStatus {
    /// `None` without `uplink.budget`.
    pub limit_bytes: Option<u64>,
    /// IP bytes, both ways.
    pub used_bytes: u64,
    /// What may have been used by now.
    pub pace_bytes: Option<u64>,
    /// What the month will have cost. `None` in its first hour.
    pub forecast_bytes: Option<u64>,
    /// Until the count starts anew.
    pub renews_seconds: u64,
    pub state: BudgetState,
    /// Whether a backlog or a resend waits for the pace.
    pub holds_backlog: bool,
    /// Whether the next try to connect waits for the budget.
    pub holds_connection: bool,
}

impl BudgetStatus {
    /// What a job may send now without holding up fresh data. A little is allowed even ahead of the
    /// pace, so that the cause can be looked for. `None` without a budget.
    pub fn room_now(&self) -> Option<u64> {
        let limit = self.limit_bytes? as f64;
        let most = self.pace_bytes? + (limit * FRESH_LIMIT) as u64;
        let room = most.saturating_sub(self.used_bytes).max((limit * LEAST_JOB_SHARE) as u64);
        Some(room.min(self.room_this_month()?))
    }

    /// What is left of the month, apart from the reserve for alarms. `None` without a budget.
    pub fn room_this_month(&self) -> Option<u64> {
        let paced = self.limit_bytes? as f64 * config::Budget::PACED_SHARE;
        Some((paced as u64).saturating_sub(self.used_bytes))
    }
}

/// The month's count, and what it allows. Without `uplink.budget` it allows everything.
///
/// 1. Give it the bytes of the network interface with [`Self::count`].
/// 2. Call [`Self::advance`] before each poll of the uplink, and at [`Self::deadline`].
/// 3. The outbox and the session ask it before they send or connect, and tell it when they have.
#[derive(Default)]
pub struct Budget {
    settings: config::Budget,
    month: Month,
    spent: Spent,
    state: BudgetState,
    /// How far the count is ahead of the pace, in shares of the budget. It is negative when behind.
    lead: f64,
    /// Publishes that have been handed out, and that the count does not have yet.
    uncounted_bytes: u64,
    /// The time of the last [`Self::advance`].
    now: Uptime,
    next_tick: Uptime,
    link: Link,
    chatter: Chatter,
    /// When fresh data last went.
    last_fresh: Option<Uptime>,
    /// Some of the fresh data that had gathered has gone, and the rest may follow.
    is_releasing: bool,
    /// When a health report last went ahead of the data that is held.
    last_health: Option<Uptime>,
}

impl Budget {
    pub fn configure(&mut self, settings: config::Budget) {
        if settings.bytes != self.settings.bytes {
            self.spent = Spent::default();
            self.state = BudgetState::OnPace;
        }
        self.settings = settings;
    }

    /// Takes IP bytes that have crossed the network interface.
    pub fn count(&mut self, ip_bytes: u64) {
        self.month.used_bytes = self.month.used_bytes.saturating_add(ip_bytes);
        self.uncounted_bytes = self.uncounted_bytes.saturating_sub(ip_bytes);
        self.charge_link(self.share(ip_bytes));
    }

    /// Works out what is allowed now. `has_backlog` tells whether messages wait in the spool.
    pub fn advance(&mut self, clock: Moment, has_backlog: impl FnOnce() -> bool, now: Uptime) {
        self.now = now;
        let elapsed = self.month.advance(clock, self.settings.day);
        if self.settings.bytes.is_none() {
            return;
        }
        if self.next_tick <= now {
            self.next_tick = now + TICK;
        }
        self.spent.earn(elapsed.div_duration_f64(self.month.length()));
        self.lead =
            self.share(self.month.used_bytes.saturating_add(self.uncounted_bytes)) - self.pace();
        let state = self.next_state(has_backlog);
        self.log_change(state);
        self.state = state;
        self.refund_lasting_connection();
    }

    pub fn deadline(&self) -> Option<Uptime> {
        self.settings.bytes.map(|_| self.next_tick)
    }

    pub fn is_on_pace(&self) -> bool {
        self.state == BudgetState::OnPace
    }

    pub fn status(&self, has_backlog: bool, holds_connection: bool) -> BudgetStatus {
        let (limit_bytes, used_bytes) = (self.settings.bytes, self.month.used_bytes);
        let most_bytes = limit_bytes.unwrap_or(u64::MAX).max(used_bytes);
        BudgetStatus {
            limit_bytes,
            used_bytes,
            pace_bytes: limit_bytes.map(|bytes| (bytes as f64 * self.pace()) as u64),
            forecast_bytes: self.month.forecast_bytes().map(|bytes| bytes.min(most_bytes)),
            renews_seconds: self.month.remaining().as_secs(),
            state: self.state,
            holds_backlog: has_backlog && !self.admits_backlog(),
            holds_connection,
        }
    }

    /// The share of the budget that may have been spent by now.
    fn pace(&self) -> f64 {
        HEAD_START + (config::Budget::PACED_SHARE - HEAD_START) * self.month.progress()
    }

    /// How long until the count is no longer ahead, if nothing more is spent.
    fn time_to_pace(&self) -> Duration {
        let months = self.lead / (config::Budget::PACED_SHARE - HEAD_START);
        self.month.length().mul_f64(months.clamp(0.0, 1.0)).min(self.month.remaining())
    }

    /// It is 0 without a budget.
    fn share(&self, bytes: u64) -> f64 {
        self.settings.bytes.map_or(0.0, |limit| bytes as f64 / limit as f64)
    }

    fn next_state(&self, has_backlog: impl FnOnce() -> bool) -> BudgetState {
        let is_ahead = self.lead > 0.0;
        let needs_room = || !self.admits_backlog() || self.lead > AMPLE_ROOM && has_backlog();
        if self.lead > LINK_LIMIT || is_ahead && self.state == BudgetState::Suspended {
            BudgetState::Suspended
        } else if self.lead > FRESH_LIMIT {
            BudgetState::Holding
        } else if is_ahead || !self.is_on_pace() && needs_room() {
            BudgetState::Stretching
        } else {
            BudgetState::OnPace
        }
    }

    fn log_change(&self, next: BudgetState) {
        let used = self.month.used_bytes;
        match (self.state, next) {
            (before, _) if before == next => {}
            (_, BudgetState::OnPace) => log::info!("uplink: the budget is on pace again"),
            (_, BudgetState::Suspended) => log::warn!(
                "uplink: {used} bytes this month are far ahead of the budget, so the link is kept for new alarms"
            ),
            (BudgetState::OnPace, _) => log::info!(
                "uplink: {used} bytes this month are ahead of the budget, so data waits in the spool"
            ),
            _ => {}
        }
    }
}
