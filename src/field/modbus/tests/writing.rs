use std::io::{BufRead, BufReader, Read as _, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use super::*;
use crate::field::modbus::writes::Rejection;

fn obedient(asked: Asked) -> Vec<u8> {
    match asked.function {
        3 => asked.plain_reply(),
        _ => sealed(
            &[[asked.unit, asked.function], asked.address.to_be_bytes(), asked.count.to_be_bytes()]
                .concat(),
        ),
    }
}

#[test]
fn the_echo_of_a_function_6_write_is_no_success() {
    for (echoes, is_there) in [(true, false), (true, true), (false, true), (false, false)] {
        let mut bench = Bench { echoes, ..Bench::of_points(&words_at(&[7])) };
        let ticket = bench.machine.write(0, 900, &[40]).unwrap();
        bench.run(5, |asked| if is_there { obedient(asked) } else { Vec::new() });
        let expected = if is_there { Outcome::Done(Vec::new()) } else { Outcome::NoAnswer };
        assert_eq!(bench.machine.poll_written(), Some((ticket, expected)), "{echoes} {is_there}");
        let writes = bench.asked.iter().filter(|asked| asked.function == 6).count();
        assert_eq!(writes, usize::from(echoes || is_there));
    }
}

#[test]
fn a_write_goes_ahead_of_the_polls_on_a_busy_line() {
    let mut busy = device(&words_at(&[100, 200, 300, 400]));
    busy.1.poll = Duration::ZERO;
    let mut bench = Bench::new(&[busy]);
    bench.run(3, obedient);
    let sent = bench.asked.len();
    bench.machine.write(0, 900, &[1, 2]).unwrap();
    bench.run(1, obedient);
    assert_eq!((bench.asked[sent].function, bench.asked[sent + 1].function), (16, 3));
}

#[test]
fn writes_are_bounded_and_never_go_to_a_bus_that_we_only_listen_to() {
    assert_eq!(listener(&words_at(&[7])).write(0, 1, &[1]), Err(Rejection::NotAllowed));
    let mut machine = Bench::of_points(&words_at(&[7])).machine;
    for (device, address, words) in [(1, 0, 1), (0, 0, 0), (0, 0, 124), (0, 65_535, 2)] {
        assert_eq!(machine.write(device, address, &vec![0; words]), Err(Rejection::Invalid));
    }
    assert_eq!((0..20).filter(|_| machine.write(0, 1, &[1]).is_ok()).count(), 16);
    assert_eq!(machine.writes.rejected_as_full, 4);
}

/// Nothing in the binary writes yet, so this meets pymodbus here and not among the system tests.
#[test]
#[expect(clippy::disallowed_methods, reason = "it drives a real peer")]
fn pymodbus_takes_functions_6_and_16_in_both_framings() {
    let python = std::env::var_os("AMPGATE_PYTHON").expect("run the tests with scripts/test");
    let folder = tempfile::tempdir().unwrap();
    let image = folder.path().join("unit.regs");
    std::fs::write(&image, "10: 0000 0000 0000").unwrap();
    for scheme in ["tcp", "rtu+tcp"] {
        let mut peer = Command::new(&python)
            .args([
                concat!(env!("CARGO_MANIFEST_DIR"), "/tests/system/support/modbus_server.py"),
                scheme,
            ])
            .arg(&image)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let url = BufReader::new(peer.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let mut stream = TcpStream::connect(url.split_once("://").unwrap().1).unwrap();
        stream.set_read_timeout(Some(Duration::from_mins(2))).unwrap();
        let bus = Bus::new("peer", Port::parse(&url, "".as_ref()).unwrap(), None);
        let (mut machine, mut log) =
            (ModbusMachine::new(&bus, &[device(&words_at(&[10, 11, 12]))]), Log::default());
        for (address, words) in [(10, &[40][..]), (11, &[41, 42]), (99, &[1])] {
            machine.write(0, address, words).unwrap();
        }
        let mut now = at_ms(0);
        while log.messages.is_empty() {
            now = now + Duration::from_millis(5);
            stream.write_all(&machine.poll_transmit(now, &mut log).unwrap_or_default()).unwrap();
            while machine.job.is_some() {
                let mut byte = [0];
                stream.read_exact(&mut byte).unwrap();
                machine.handle_bytes(&byte, now, &mut log);
            }
        }
        let outcomes: Vec<_> =
            std::iter::from_fn(|| machine.poll_written()).map(|it| it.1).collect();
        assert_eq!(outcomes, [Outcome::Done(vec![]), Outcome::Done(vec![]), Outcome::Exception(2)]);
        assert_eq!(log.messages, ["r10=40 r11=41 r12=42"]);
        peer.kill().and_then(|()| peer.wait()).unwrap();
    }
}
