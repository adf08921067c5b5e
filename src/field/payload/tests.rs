use super::*;
use crate::field::ById;
use crate::field::testing::{Log, device_from_toml};
use crate::model::Uptime;

fn read(points: &str, payload: &[u8]) -> Vec<String> {
    let profile =
        format!("protocol = 'frame'\n[[message]]\nid = 1\nname = 'm'\npoints = [{points}]");
    let mut log = Log::default();
    ById::new(&[device_from_toml(&profile)]).decode(1, payload, Uptime::ZERO, &mut log);
    log.messages
}

#[test]
fn arrays_interleave_and_leave_later_points_where_they_are() {
    let profile = "protocol = 'can'\n[[message]]\nid = 1\nname = 'm'\npoints = [
        { name = 'v{}', byte = 0, type = 'u16', count = 2, stride = 3 },
        { name = 't{}', byte = 2, type = 'u8', count = 2, stride = 3, sign_bit = true },
        { name = 'total', byte = 6, type = 'bcd', length = 2 }]";
    let mut log = Log::default();
    let payload = [1, 0, 0x85, 2, 0, 5, 0x34, 0x12];
    ById::new(&[device_from_toml(profile)]).decode(1, &payload, Uptime::ZERO, &mut log);
    assert_eq!(log.messages, ["v1=1 v2=2 t1=-5 t2=5 total=1234"]);
}

#[test]
fn each_type_reads_its_bytes() {
    for (keys, payload, expected) in [
        ("type = 'i16'", &[0xFF, 0xFF][..], "-1"),
        ("type = 'u16', byte_order = 'big'", &[1, 2], "258"),
        ("type = 'i24'", &[0xFE, 0xFF, 0xFF], "-2"),
        ("type = 'u64'", &[0xFF; 8], "18446744073709551615"),
        ("type = 'i64'", &[0xFF; 8], "-1"),
        ("type = 'f32', byte_order = 'big'", &[0x43, 0x66, 0x33, 0x33], "230.2"),
        ("type = 'i16', bit = 6, bits = 4", &[0xC0, 0x03], "-1"),
        ("type = 'bool', bit = 7", &[0x80], "true"),
        ("type = 'u8', bit = 2, bits = 2, equals = 1", &[0b1000], "false"),
        ("type = 'i16', scale = 0.1, unavailable = [0x8000]", &[0, 0x80], "unavailable"),
        ("type = 'i16', unavailable = [-32768]", &[0, 0x80], "unavailable"),
        ("type = 'text', length = 8", b"BYD \0\xFF\xFF\xFF", "BYD"),
        ("type = 'text', length = 8", b"a\"\nb", "a\"\nb"),
    ] {
        assert_eq!(
            read(&format!("{{ name = 'p', byte = 0, {keys} }}"), payload),
            [format!("p={expected}")]
        );
    }
}

#[test]
fn points_after_a_list_count_from_its_end() {
    let points = "{ name = 't{}', byte = 1, type = 'u8', list = true }, { name = 'z', byte = 0, type = 'u8' }";
    assert_eq!(read(points, &[0, 2, 7, 8, 9]), ["t1=7 t2=8 z=9"]);
    assert_eq!(read(points, &[0, 2, 7]), ["t1=7"]);
    assert!(read(points, &[0]).is_empty());
}

#[test]
fn a_list_may_have_more_than_255_items_but_a_damaged_count_makes_no_more() {
    let (_, device) = device_from_toml(
        "protocol = 'frame'\n[frame]\nlength = { byte = 3, size = 2 }\n[[message]]\nid = 1\nname = 'm'\n\
         points = [{ name = 'n', byte = 0, type = 'u16' }, \
         { name = 'c{}', byte = 2, type = 'u16', count = 'n' }, { name = 'z', byte = 0, type = 'u16' }]",
    );
    let mut reader = Reader::default();
    let words = std::iter::once(416).chain(1..=416).chain([87]);
    let payload: Vec<u8> = words.flat_map(u16::to_le_bytes).collect();
    assert_eq!(reader.read(&device.profile.messages[0], &payload), payload.len());
    assert_eq!(reader.values.iter().skip(416).collect::<Vec<_>>(), [416, 87].map(Raw::Integer));
    reader.read(&device.profile.messages[0], &[0xFF; 4]);
    assert_eq!(reader.list_lengths, [416, 255]);
}

#[test]
fn parts_count_from_the_profile_s_first_number_which_is_never_guessed() {
    let heard = |key: &str| {
        let mut decoder = ById::new(&[device_from_toml(&format!(
            "protocol = 'can'\n[[message]]\nid = 1\nname = 'm'\npart_bytes = 1\n{key}\n\
             points = [{{ name = 'a', byte = 0, type = 'u8' }}, {{ name = 'b', byte = 1, type = 'u8' }}]"
        ))]);
        let mut log = Log::default();
        for part in [[0, 10], [1, 11], [2, 12]] {
            decoder.decode(1, &part, Uptime::ZERO, &mut log);
        }
        log.messages.concat()
    };
    assert_eq!(["first_part = 0", "first_part = 1", ""].map(heard), ["a=10 b=11", "a=11 b=12", ""]);
}
