//! Leases that have no set-point: those that a start finds, and those whose device a reload has
//! moved.
//!
//! Such a lease is an orphan until the configuration has its point at the place where it was taken.
//! Then a set-point undoes it. Any other device would get a value that was never its own.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::Control;
use super::audit::Entry;
use super::lease::{Lease, Place, PointRecord};
use super::set_point::{Closed, SetPoint};
use super::store::Recovered;
use crate::config::Writable;
use crate::model::Uptime;
use crate::observe::printable;

/// The device files that serial ports lead to at present, by the ports' names. They are never
/// stored, because a file such as `/dev/ttyUSB0` may be another adapter after a reboot.
pub type PortFiles = BTreeMap<String, PortFile>;

/// Where the name of a serial port leads.
pub struct PortFile {
    pub path: PathBuf,
    /// The name is a symbolic link, as in `/dev/serial/by-id`, which follows its adapter.
    pub is_link: bool,
}

/// A lease that waits for its point.
pub struct Orphan {
    /// The record's key in the journal.
    key: String,
    pub record: PointRecord,
    is_logged: bool,
}

impl Orphan {
    pub fn new(key: String, record: PointRecord) -> Self {
        Self { key, record, is_logged: false }
    }

    /// Why its safe value cannot be written by the gateway of this id.
    pub fn obstacle(&self, gateway: &str) -> String {
        let Some(Lease { place: Some(place), gateway: taker, .. }) = &self.record.lease else {
            return "it is no longer writable".to_owned();
        };
        if taker == gateway {
            format!("it is no longer configured at {place}")
        } else {
            format!("the gateway {taker} set it at {place}, where it is not writable now")
        }
    }

    /// Whether the lease may be undone at `target`. `is_writable` says whether the configuration
    /// allows commands there.
    fn belongs_to(
        &self,
        target: &Writable,
        is_writable: bool,
        gateway: &str,
        files: &PortFiles,
    ) -> bool {
        let PointRecord { device, point, lease, .. } = &self.record;
        match lease {
            Some(Lease { place: Some(place), gateway: taker, .. }) => {
                self.is_same_place(place, target, files)
                    && *point == target.setting.point.name
                    && (is_writable || taker == gateway)
            }
            // The first release stored neither a place nor a gateway.
            _ => is_writable && target.is(device, point),
        }
    }

    /// Whether `target` is at the lease's `place`, perhaps by another name of its serial port.
    fn is_same_place(&self, place: &Place, target: &Writable, files: &PortFiles) -> bool {
        let mut present = Place::of(target);
        if let (Some(taken_at), Some(configured)) =
            (files.get(&place.port), files.get(&target.port))
        {
            // A name that is no link may have passed to another adapter, so the device's must fit too.
            let is_same_adapter = taken_at.is_link || self.record.device == target.device;
            if taken_at.path == configured.path && is_same_adapter {
                present.port.clone_from(&place.port);
            }
        }
        *place == present
    }
}

impl Control {
    /// Drops the orphans of a point, whose device is gone for good. Returns how many there were.
    pub fn forget(&mut self, device: &str, point: &str, now: Uptime) -> usize {
        self.wake(now);
        let is_it = |Orphan { record, .. }: &mut Orphan| {
            let is_its_part = record.lease.as_ref().is_some_and(|lease| lease.part_of == point);
            record.device == device && (record.point == point || is_its_part)
        };
        let forgotten: Vec<_> = self.orphans.extract_if(.., is_it).collect();
        for orphan in &forgotten {
            self.cx.store.remove_lease(&orphan.key);
        }
        self.cx.store.journal.request_sync();
        self.place_orphans(&PortFiles::new());
        forgotten.len()
    }

    /// The ports of the orphans and of the configured points. `None` while there is no orphan.
    pub fn ports_to_resolve(&self) -> Option<Vec<String>> {
        let places = self.orphans.iter().filter_map(|it| it.record.lease.as_ref()?.place.as_ref());
        let mut ports: Vec<String> = places.map(|place| place.port.clone()).collect();
        if ports.is_empty() {
            return None;
        }
        ports.extend(self.all_settings.iter().map(|it| it.port.clone()));
        Some(ports)
    }

    /// Takes where the ports of [`Self::ports_to_resolve`] lead.
    pub fn handle_port_files(&mut self, files: &PortFiles, now: Uptime) {
        let orphans = std::mem::take(&mut self.orphans);
        let has_place = orphans.iter().any(|orphan| self.set_point_for(orphan, files).is_some());
        self.orphans = orphans;
        // Placing writes to the journal, and this is called again and again.
        if has_place {
            self.wake(now);
            self.place_orphans(files);
        }
    }

    /// Takes in what earlier runs stored.
    pub(super) fn adopt(&mut self, Recovered { entries, records, may_lack_leases }: Recovered) {
        let cx = &mut self.cx;
        self.schedules.adopt(&entries);
        let is_stored = |entry: &Entry| self.schedules.has(&entry.device, &entry.id);
        cx.audit.adopt(&entries, &mut cx.store.journal, cx.clock, is_stored);
        cx.claims.adopt(&entries, &mut cx.store.journal, cx.now);
        for (key, record) in records {
            if let Some(set_point) = self.set_points.iter_mut().find(|it| it.record.key() == key) {
                set_point.adopt_counts(record.clone());
            }
            if record.lease.is_some() {
                self.orphans.push(Orphan::new(key, record));
            }
        }
        self.place_orphans(&PortFiles::new());
        if may_lack_leases {
            self.assume_leases();
        }
    }

    /// Gives each orphan whose point is configured to that point's set-point.
    pub(super) fn place_orphans(&mut self, files: &PortFiles) {
        for mut orphan in std::mem::take(&mut self.orphans) {
            if let Some(at) = self.set_point_for(&orphan, files) {
                self.cx.store.remove_lease(&orphan.key);
                let set_point = &mut self.set_points[at];
                set_point.undo(orphan.record, &self.cx);
                continue;
            }
            // Another device has its name now, and needs its key.
            if self.set_points.iter().any(|set_point| set_point.record.key() == orphan.key) {
                self.cx.store.remove_lease(&orphan.key);
                orphan.key = orphan.record.orphan_key();
                self.cx.store.put_record(&orphan.key, &orphan.record);
            }
            if !orphan.is_logged {
                orphan.is_logged = true;
                let PointRecord { device, point, .. } = &orphan.record;
                let why = orphan.obstacle(&self.cx.gateway);
                let line = format!("{device}/{point} may still hold a commanded value, but {why}");
                log::error!("{}", printable(&line));
            }
            self.orphans.push(orphan);
        }
        for set_point in self.set_points.iter().filter(|set_point| set_point.record.lease.is_some())
        {
            set_point.save(&mut self.cx);
        }
        for set_point in &mut self.set_points {
            let records = self.orphans.iter().map(|orphan| &orphan.record);
            let namesakes = records.filter(|it| set_point.target.is(&it.device, &it.point));
            set_point.orphaned = namesakes.cloned().collect();
        }
    }

    /// The index of the set-point that is to undo `orphan`. One is made if the point is not
    /// writable.
    fn set_point_for(&mut self, orphan: &Orphan, files: &PortFiles) -> Option<usize> {
        let gateway = &self.cx.gateway;
        let fits = |it: &SetPoint| {
            orphan.belongs_to(&it.target, it.closed != Some(Closed::NotWritable), gateway, files)
        };
        if let Some(at) = self.set_points.iter().position(fits) {
            return Some(at);
        }
        let target =
            self.all_settings.iter().find(|it| orphan.belongs_to(it, false, gateway, files))?;
        let mut set_point = SetPoint::new(target.clone(), &self.cx);
        set_point.closed = Some(Closed::NotWritable);
        self.set_points.push(set_point);
        Some(self.set_points.len() - 1)
    }

    /// Gives every point its safe value, because it is not known which of them have leases.
    pub(super) fn assume_leases(&mut self) {
        if std::mem::replace(&mut self.has_assumed_leases, true) {
            return;
        }
        for set_point in self.set_points.iter_mut().filter(|it| !it.target.setting.is_mode()) {
            let can_revert =
                set_point.assume_a_lease(&mut self.cx) || set_point.record.lease.is_some();
            let PointRecord { device, point, .. } = &set_point.record;
            if can_revert {
                log::warn!("the leases cannot be read, so {device}/{point} gets its safe value");
            } else {
                log::error!(
                    "the leases cannot be read, and {device}/{point} has no safe value; check it"
                );
            }
        }
    }
}
