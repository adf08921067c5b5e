//! Several gateways of a site, and one register that all of them reach.

use std::fmt::Write;
use std::path::Path;

use super::rig::{FACTORY, Rig, edited};
use super::{HOLD, silence};
use crate::config::{Config, Fallback};
use crate::control::Source;
use crate::storage::Disk;

struct Site {
    gateways: Vec<Rig>,
    is_up: Vec<bool>,
    /// The pairs that cannot reach each other, with the lower index first.
    cuts: Vec<(usize, usize)>,
    value: u16,
    writes: Vec<u16>,
}

impl Site {
    /// `write` are keys of the profile's. The gateways after the first two cannot write the point.
    fn new(count: usize, write: &str) -> Self {
        let mut members = String::new();
        for index in 0..count {
            writeln!(members, "site.members.g{index} = '127.0.0.1:{}'", index + 1).unwrap();
        }
        let gateway = |index| {
            let head = format!("{members}gateway.id = 'g{index}'");
            let edits = [("gateway.id = 'g'", &*head), ("bus = 'b',", "bus = 'b', shared = true,")];
            let site = "permanent = true";
            Rig::with(edited(write, (index < 2).then_some(site), &edits))
        };
        let mut site = Self {
            gateways: (0..count).map(gateway).collect(),
            is_up: vec![true; count],
            cuts: Vec::new(),
            value: FACTORY,
            writes: Vec::new(),
        };
        (0..count).for_each(|index| site.tell_links(index, true));
        site.pass(2);
        site
    }

    fn peers(&self, one: usize) -> Vec<usize> {
        let is_linked = |&other: &usize| {
            other != one
                && self.is_up[other]
                && !self.cuts.contains(&(one.min(other), one.max(other)))
        };
        (0..self.gateways.len()).filter(is_linked).collect()
    }

    fn tell_link(&mut self, one: usize, other: usize, is_up: bool) {
        for (end, peer) in [(one, other), (other, one)] {
            let rig = &mut self.gateways[end];
            rig.control.handle_link(peer, is_up, rig.now);
        }
    }

    fn tell_links(&mut self, one: usize, is_up: bool) {
        for other in self.peers(one) {
            self.tell_link(one, other, is_up);
        }
    }

    fn cut(&mut self, one: usize, other: usize) {
        self.cuts.push((one, other));
        self.tell_link(one, other, false);
    }

    fn heal(&mut self) {
        for (one, other) in std::mem::take(&mut self.cuts) {
            if self.is_up[one] && self.is_up[other] {
                self.tell_link(one, other, true);
            }
        }
    }

    fn switch_off(&mut self, index: usize) {
        self.tell_links(index, false);
        self.is_up[index] = false;
    }

    fn switch_on(&mut self, index: usize) {
        self.gateways[index].cut_power(1);
        self.is_up[index] = true;
        self.tell_links(index, true);
    }

    /// In a turn, each gateway does one thing and tells its peers what it has to tell.
    fn turn(&mut self) {
        let end = self.gateways[0].now + std::time::Duration::from_millis(20);
        for index in (0..self.gateways.len()).filter(|&index| self.is_up[index]) {
            let peers = self.peers(index);
            let rig = &mut self.gateways[index];
            rig.registers.insert(900, self.value);
            rig.step();
            self.value = rig.value();
            self.writes.extend(rig.writes.drain(..).map(|(_, value)| value));
            let Some(claims) = rig.control.poll_claims(rig.now) else { continue };
            for peer in peers {
                let rig = &mut self.gateways[peer];
                rig.control.handle_claims(index, &claims, rig.now);
            }
        }
        self.gateways.iter_mut().for_each(|rig| rig.now = end);
    }

    fn pass(&mut self, seconds: u64) {
        (0..50 * seconds).for_each(|_| self.turn());
    }

    fn command(&mut self, index: usize, value: u16, rest: &str) {
        let rig = &mut self.gateways[index];
        rig.command(&format!("{value} at {}", rig.now.as_millis()), value, rest);
        self.pass(1);
    }

    fn statuses(&mut self, index: usize) -> Vec<String> {
        self.gateways[index].results.drain(..).map(|it| it.status.to_string()).collect()
    }
}

#[test]
fn the_newest_command_takes_the_point_over_with_its_way_back() {
    for second in [40, 50] {
        let mut site = Site::new(2, "");
        site.command(0, 40, r#","hold":"5s""#);
        site.command(1, second, r#","hold":"10s""#);
        site.pass(8);
        assert_eq!(site.value, second);
        site.pass(30);
        let mut expected = vec![40, second, FACTORY];
        expected.dedup();
        assert_eq!(site.writes, expected);
        assert_eq!(
            [site.statuses(0), site.statuses(1)].concat(),
            ["applied", "applied", "reverted"]
        );
    }
}

#[test]
fn a_second_command_at_any_step_of_the_first_is_applied_and_the_first_value_returns() {
    for (first, second) in [(0, 1), (1, 0)] {
        for turns in 0..40 {
            let mut site = Site::new(2, "");
            site.gateways[first].command("first", 40, r#","hold":"200ms""#);
            (0..turns).for_each(|_| site.turn());
            site.command(second, 50, r#","hold":"200ms""#);
            site.pass(4);
            assert!(site.value == FACTORY && site.writes.len() <= 4, "{turns}: {:?}", site.writes);
            assert_eq!(
                [0, 1].map(|index| site.statuses(index).remove(0)),
                ["applied"; 2],
                "{turns}"
            );
        }
    }
}

#[test]
fn a_command_that_was_issued_earlier_takes_nothing_over() {
    let mut site = Site::new(2, "");
    let issued = |seconds| format!(r#"{HOLD},"issued":"{}""#, site.gateways[0].date(seconds));
    let (older, newer) = (issued(-2), issued(-1));
    site.command(0, 40, &newer);
    site.command(1, 50, &older);
    assert_eq!((site.statuses(1), site.value), (vec!["rejected".to_owned()], 40));
}

#[test]
fn a_takeover_that_fails_undoes_the_hold_that_it_has_ended() {
    let mut site = Site::new(2, "");
    site.command(0, 40, HOLD);
    site.gateways[1].command("b", 50, HOLD);
    while !site.gateways[0].control.status(site.gateways[0].now).holds.is_empty() {
        site.turn();
    }
    site.gateways[1].trouble = Some(silence());
    site.pass(31);
    site.gateways[1].trouble = None;
    site.pass(5);
    assert_eq!(site.writes, [40, FACTORY]);
}

#[test]
fn a_dead_owners_hold_is_undone_when_it_ends_even_if_the_other_has_restarted() {
    for restarts in [false, true] {
        let mut site = Site::new(2, "");
        site.command(0, 40, r#","hold":"10s""#);
        site.switch_off(0);
        if restarts {
            site.switch_on(1);
        }
        site.pass(9);
        assert_eq!(site.value, 40);
        site.pass(9);
        assert_eq!((site.value, site.statuses(1)), (FACTORY, vec!["reverted".to_owned()]));
        site.switch_on(0);
        site.pass(5);
        assert_eq!(site.writes, [40, FACTORY]);
    }
}

#[test]
fn an_owner_that_returns_leaves_its_successors_value_alone() {
    for (hold, writes) in [(r#","hold":"10s""#, &[40, 50, FACTORY][..]), ("", &[40, 50])] {
        let mut site = Site::new(3, "");
        site.command(0, 40, HOLD);
        site.switch_off(0);
        site.command(1, 50, hold);
        site.switch_on(0);
        site.pass(80);
        assert_eq!(site.writes, writes);
    }
}

#[test]
fn an_owner_that_restarts_undoes_its_lease_with_or_without_the_others() {
    for is_alone in [false, true] {
        let mut site = Site::new(2, "");
        site.command(1, 40, HOLD);
        if is_alone {
            site.switch_off(0);
        }
        site.switch_off(1);
        site.switch_on(1);
        site.pass(3);
        assert_eq!(site.writes, [40, FACTORY]);
    }
}

#[test]
fn a_gateway_that_was_away_learns_of_a_lease_from_one_that_does_not_share_the_point() {
    let mut site = Site::new(3, "");
    site.switch_off(1);
    site.command(0, 40, HOLD);
    site.switch_off(0);
    site.switch_on(1);
    site.command(1, 50, r#","hold":"1s""#);
    site.pass(5);
    assert_eq!(site.writes, [40, 50, FACTORY]);
}

#[test]
fn without_a_quorum_no_value_is_taken_for_what_the_device_held_before() {
    let mut site = Site::new(2, "");
    site.cut(0, 1);
    site.command(0, 40, r#","hold":"40s""#);
    site.command(1, 50, HOLD);
    site.pass(45);
    assert!(site.gateways[1].results[0].reason.starts_with("too few gateways"));
    assert_eq!(site.writes, [40, FACTORY]);
}

#[test]
fn the_two_parts_of_a_split_site_do_not_fight_and_end_at_the_safe_value() {
    for heals_after in [1, 10, 30] {
        let mut site = Site::new(2, "safe = 20");
        site.cut(0, 1);
        site.command(0, 40, r#","hold":"20s""#);
        site.command(1, 50, r#","hold":"5s""#);
        site.pass(heals_after);
        site.heal();
        site.pass(30);
        assert!(site.value == 20 && site.writes.len() <= 6, "{:?}", site.writes);
        assert_eq!(site.writes[..2], [40, 50]);
    }
}

#[test]
fn a_hold_is_released_through_any_gateway_and_a_slot_waits_for_another_gateways_hold() {
    let mut site = Site::new(2, "");
    site.command(0, 40, HOLD);
    site.gateways[1].send(r#""id":"r","release":true,"ttl":"9s""#, Source::SiteJson);
    site.pass(2);
    assert_eq!(
        (site.value, site.statuses(1)),
        (FACTORY, vec!["reverted".into(), "applied".into()])
    );

    site.command(0, 41, r#","hold":"5s""#);
    site.gateways[1].schedule(1, &[(0, 20, r#""limit":50"#)]);
    site.pass(2);
    assert_eq!(site.value, 41);
    site.pass(5);
    assert_eq!(site.value, 50);
    site.pass(20);
    assert_eq!(site.value, FACTORY);
}

/// `tests/fixtures/README.md` says what is in it.
#[test]
#[expect(clippy::disallowed_methods, reason = "it reads a fixture")]
fn a_folder_with_a_mirror_a_claim_and_a_fallback_opens_whole() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/control-2/control-v1");
    let files: Vec<String> = folder
        .read_dir()
        .unwrap()
        .map(|it| it.unwrap().file_name().into_string().unwrap())
        .collect();
    let main = files.iter().find(|name| Fallback::is_configuration(name)).unwrap();
    let fallback = Config::load(&folder.join(main)).unwrap();
    let [first, second] = [0, 1].map(|index| Site::new(2, "").gateways.remove(index).config);
    // The second gateway finds the first one's claim, and waits for the end of its hold.
    for (config, is_damaged, seconds) in
        [(fallback, false, 0), (first, true, 0), (second, false, 60)]
    {
        let mut rig = Rig::with(config);
        rig.registers.insert(900, 40);
        for name in &files {
            rig.disk.write(name, 0, &std::fs::read(folder.join(name)).unwrap()).unwrap();
        }
        if is_damaged {
            rig.disk.tamper("journal-1", Vec::clear);
        }
        rig.pass(seconds);
        assert_eq!(rig.writes, []);
        rig.pass(10);
        assert_eq!(rig.writes, [(900, FACTORY)]);
    }
}

#[test]
fn whatever_fails_in_whatever_order_the_first_value_returns_in_the_end() {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let count = random.usize(2..=3);
        let mut site = Site::new(count, "");
        for step in 0..40 {
            let (one, other) = (random.usize(..count), random.usize(..count));
            match random.u8(..8) {
                0 if site.is_up[one] => site.switch_off(one),
                0..=2 if !site.is_up[one] => site.switch_on(one),
                3 if one < other => site.cut(one, other),
                4 => site.heal(),
                _ => {
                    let hold = format!(r#","hold":"{}ms""#, random.u16(1..4000));
                    site.gateways[one].command(&step.to_string(), random.u16(..50), &hold);
                }
            }
            let most = if random.bool() { 10 } else { 200 };
            (0..random.u16(..most)).for_each(|_| site.turn());
        }
        site.heal();
        for index in 0..count {
            if !site.is_up[index] {
                site.switch_on(index);
            }
        }
        site.pass(45);
        assert_eq!(site.value, FACTORY, "{seed}: {:?}", site.writes);
    }
}

#[test]
fn an_owner_that_comes_back_does_not_undo_what_the_others_have_undone() {
    for (write, is_taken_over) in [("", false), ("safe = 77", false), ("", true)] {
        let mut site = Site::new(3, write);
        site.command(0, 40, r#","hold":"5s""#);
        site.switch_off(0);
        if is_taken_over {
            site.command(1, 50, r#","hold":"5s""#);
        }
        site.pass(20);
        assert_eq!(site.value, FACTORY);
        // The installer gives the device another value.
        site.value = 60;
        site.switch_on(0);
        site.pass(20);
        assert_eq!(site.value, 60, "{write:?} {is_taken_over}");
        assert!(site.gateways[0].control.status(site.gateways[0].now).holds.is_empty());
    }
}
