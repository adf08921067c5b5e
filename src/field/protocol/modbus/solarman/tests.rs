use super::frame::{NO_ANSWER, WRONG_SERIAL};
use super::*;
use crate::config::Port;
use crate::field::testing::{Log, device_from_toml};
use crate::testing::at_ms;

const SERIAL: u32 = 2_712_345_678;

struct Rig {
    gateway: Solarman,
    log: Log,
    now: Uptime,
}

impl Rig {
    fn new(serial: Option<u32>) -> Self {
        let device = device_from_toml(
            "protocol = 'modbus'\n[[message]]\nid = 1\nname = 'm'\n\
             points = [{ name = 'p', registers = [170], type = 'u16' }]",
        );
        let bus = Bus::new("stick", Port::Solarman { host: "host:8899".into(), serial }, None);
        let mut gateway = Solarman::new(&bus, serial, &[device]);
        gateway.handle_open();
        Self { gateway, log: Log::default(), now: at_ms(1000) }
    }

    fn next_request(&mut self) -> Frame {
        loop {
            if let Some(bytes) = self.gateway.poll_transmit(self.now, &mut self.log) {
                let mut parser = Parser::default();
                parser.push(&bytes);
                return parser.next().unwrap().unwrap();
            }
            self.now = self.gateway.deadline().unwrap();
        }
    }

    fn receive(&mut self, bytes: &[u8]) {
        for byte in bytes {
            self.gateway.handle_bytes(&[*byte], self.now, &mut self.log);
        }
    }
}

fn response(sequence: u8, body: &[u8]) -> Vec<u8> {
    Frame { control: RESPONSE, sequence, serial: SERIAL, body: body.to_vec() }.to_bytes()
}

fn word(value: u16) -> Vec<u8> {
    let data = [2].into_iter().chain(value.to_be_bytes()).collect();
    codec::Frame { transaction_id: 0, unit: 1, function: READ_HOLDING, data }.to_bytes(false)
}

#[test]
fn a_request_is_the_one_that_a_real_stick_has_answered() {
    let body = vec![1, 3, 0, 0xAA, 0, 1, 0xA4, 0x2A];
    let bytes = Frame { control: REQUEST, sequence: 0x97, serial: 0x8E2C_4CAA, body }.to_bytes();
    assert_eq!(bytes[..12], [0xA5, 0x17, 0, 0x10, 0x45, 0x97, 0, 0xAA, 0x4C, 0x2C, 0x8E, 2]);
    assert_eq!((bytes.len(), &bytes[34..]), (36, &[0x32, 0x15][..]));
}

#[test]
fn the_serial_number_is_taken_from_the_refusal_of_the_first_request() {
    let mut rig = Rig::new(None);
    let first = rig.next_request();
    rig.receive(&response(first.sequence, &WRONG_SERIAL));
    let second = rig.next_request();
    assert_eq!((first.serial, second.serial, &second.body), (0, SERIAL, &first.body));
    rig.receive(&response(second.sequence, &word(266)));
    assert_eq!(rig.log, Log { messages: vec!["p=266".into()], ..Log::default() });
}

#[test]
fn a_stick_with_another_number_than_the_given_one_is_not_read() {
    let mut rig = Rig::new(Some(7));
    let request = rig.next_request();
    rig.receive(&response(request.sequence, &word(266)));
    assert_eq!(rig.next_request().serial, 7);
    assert!(rig.log.messages.is_empty());
    assert_eq!(rig.log.faults[0], Fault::OtherStick { serial: SERIAL });
}

#[test]
fn only_the_response_to_our_request_is_read_among_noise_and_other_frames() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut rig = Rig::new(Some(SERIAL));
    // Enough for the sequence number to wrap, and for one reply whose own checksum is 0.
    let zero_sum = (0..=u16::MAX).find(|&it| word(it).ends_with(&[0, 0])).unwrap();
    for value in (0..300).chain([zero_sum; 2]) {
        let sequence = rig.next_request().sequence;
        let heartbeat = Frame { control: 0x47, sequence, serial: SERIAL, body: vec![0] };
        let mut damaged = response(sequence, &word(9999));
        damaged[random.usize(4..30)] ^= 1 << random.u8(..8);
        let noise: Vec<u8> = (0..random.usize(..20)).map(|_| random.u8(..)).collect();
        let ours = [word(value), vec![0; 2 * usize::from(sequence % 2)]].concat();
        rig.receive(&[heartbeat.to_bytes(), response(0, &word(8888)), damaged, noise].concat());
        rig.receive(&response(sequence, &ours).repeat(2));
        assert_eq!(std::mem::take(&mut rig.log.messages), [format!("p={value}")]);
    }
    assert_eq!(rig.log.faults, []);
}

#[test]
fn a_silent_inverter_a_late_response_and_a_cut_one_cost_one_request_each() {
    let mut rig = Rig::new(Some(SERIAL));
    let sequence = rig.next_request().sequence;
    rig.receive(&response(sequence, &NO_ANSWER));
    let late = rig.next_request().sequence;
    rig.receive(&[0xA5, 0, 1, 0x10, RESPONSE]);
    rig.next_request();
    rig.receive(&response(late, &word(1)));
    let expected =
        [Fault::Unreachable { unit: 1 }, Fault::Silent { unit: 1 }, Fault::Late { unit: 1 }];
    assert_eq!((rig.log.faults, rig.log.messages.len()), (expected.to_vec(), 0));
}

#[test]
fn a_response_with_two_replies_is_not_read() {
    let mut rig = Rig::new(Some(SERIAL));
    let sequence = rig.next_request().sequence;
    rig.receive(&response(sequence, &[word(1100), word(100)].concat()));
    assert_eq!((rig.log.faults, rig.log.messages.len()), (vec![Fault::Unexpected], 0));
}
