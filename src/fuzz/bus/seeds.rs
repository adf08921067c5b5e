//! Conversations between our master and the simulator, as each role hears them.

use super::protocols::Speech;
use super::{ECHO, FRAME, RAW, REOPEN, REPLY, REQUEST, ROLES, Role, Setup, WAIT, devices};
use crate::fuzz::script;
use crate::model::{Uptime, earliest};
use crate::sim::NoSink;

/// Enough to discover a SunSpec device, and read some of it.
const EXCHANGES: usize = 24;
const PIECE_SIZES: [u8; 3] = [1, 7, 2];

pub fn all<S: Speech>() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for device in 0..devices::<S>().len() as u8 {
        for port in 0..S::ports().len() as u8 {
            let exchanges = converse(&Setup::new::<S>([device, 0, port]));
            let roles = 0..ROLES.len() as u8;
            seeds.extend(roles.map(|role| seed::<S>([device, role, port], &exchanges)));
        }
    }
    seeds
}

/// Each reply with its request, which is empty if the device spoke unasked.
fn converse(setup: &Setup) -> Vec<(Vec<u8>, Vec<u8>)> {
    let (mut master, mut player, mut now) = (setup.protocol(), setup.player(), Uptime::ZERO);
    master.handle_open();
    let mut exchanges = Vec::new();
    while exchanges.len() < EXCHANGES && exchanges.iter().map(size).sum::<usize>() < 2048 {
        let request = master.poll_transmit(now, &mut NoSink).unwrap_or_default();
        player.handle_bytes(&request, now, &mut NoSink);
        if let Some(reply) = player.poll_transmit(now, &mut NoSink) {
            master.handle_bytes(&reply, now, &mut NoSink);
            exchanges.push((request, reply));
        }
        now = now.max(earliest([master.deadline(), player.deadline()]).unwrap());
    }
    exchanges
}

fn size((request, reply): &(Vec<u8>, Vec<u8>)) -> usize {
    request.len() + reply.len()
}

fn seed<S: Speech>(choices: [u8; 3], exchanges: &[(Vec<u8>, Vec<u8>)]) -> Vec<u8> {
    let setup = Setup::new::<S>(choices);
    let mut seed = [choices, PIECE_SIZES].concat();
    for (request, reply) in exchanges {
        if setup.role != Role::Master {
            match &S::bodies(&setup, request)[..] {
                // A request need not be framed like a reply. Its first two bytes may be a transaction.
                [body] if S::frame(&setup, body).ends_with(&request[request.len().min(2)..]) => {
                    script::push(&mut seed, FRAME, body)
                }
                _ => script::push(&mut seed, RAW, request),
            }
        }
        if setup.role != Role::Device {
            for body in S::bodies(&setup, reply) {
                script::push(&mut seed, REPLY, &body);
            }
        }
    }
    let last_reply = &exchanges.last().unwrap().1[..];
    for (letter, bytes) in [
        (REQUEST, &[0][..]),
        (REQUEST, &[0, 0, 1, 0, 1]),
        (ECHO, &[]),
        (REPLY, &[]),
        (RAW, &last_reply[..last_reply.len().min(200)]),
        (WAIT, &[30]),
    ] {
        script::push(&mut seed, letter, bytes);
    }
    if setup.role != Role::Device {
        script::push(&mut seed, REOPEN, &[]);
    }
    seed
}
