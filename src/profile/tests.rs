use super::*;

fn error(text: &str) -> String {
    Profile::parse(&Source::new("p.toml", "", text)).unwrap_err().to_string()
}

#[test]
fn every_file_in_profiles_is_built_in_and_loads() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("profiles");
    assert_eq!(folder.read_dir().unwrap().count(), BUILT_IN.len());
    for (name, _) in BUILT_IN {
        assert!(!load(name, Path::new("")).unwrap().description.is_empty(), "{name}");
    }
}

#[test]
fn a_wrong_point_is_named_with_its_line() {
    for (point, expected) in [
        (r#"name = "a", byte = 0, type = "u17""#, "unknown value `u17`, expected one of `u8`"),
        (
            r#"name = "a", byte = 254, type = "u16""#,
            "ends at byte 256, but a payload has at most 255",
        ),
        (r#"name = "a", byte = -1, type = "u16""#, "byte is -1, but must be 0 to"),
        (r#"name = "a", byte = 0, type = "u8", bit = 8"#, "bit is 8, but must be 0 to 7"),
        (
            r#"name = "a", byte = 0, type = "u8", bit = 6, bits = 3"#,
            "bits is 3, but must be 1 to 2",
        ),
        (r#"name = "a", byte = 0, type = "u8", scale = 0"#, "scale is 0"),
        (r#"name = "a", byte = 0, type = "u8", scale = nan"#, "NaN is not a decimal"),
        (r#"name = "a", byte = 0, type = "u8", unavailable = [256]"#, "must be -128 to 255"),
        (r#"name = "a", byte = 0, type = "text""#, "needs its length"),
        (r#"name = "a", byte = 0, type = "f32", bit = 1"#, "only for integers"),
        (r#"name = "a/b", byte = 0, type = "u8""#, "\"a/b\" is not a name"),
        (r#"name = "a", byte = 0, type = "u8", list = true"#, "needs {} in its name"),
        (r#"name = "ok", byte = 1, type = "u8""#, "a second point is named \"ok\""),
        (r#"name = "a", byte = 0, type = "u8", when = { oc = 1 }"#, "the choices are ok"),
        (r#"name = "a", byte = 0, type = "u8", labels = { on = "1" }"#, "not a raw value"),
    ] {
        let error = error(&format!(
            "protocol = \"frame\"\n[[message]]\nid = 1\nname = \"m\"\npoints = [\n\
             {{ name = \"ok\", byte = 0, type = \"u8\" }},\n{{ {point} }},\n]"
        ));
        assert!(error.starts_with("p.toml:7: ") && error.contains(expected), "{error}");
    }
}

#[test]
fn a_pylontech_profile_cannot_name_a_command_that_writes() {
    for command in ["0x94", "0x95", "0x49"] {
        let error = error(&format!(
            "protocol = \"pylontech\"\n[[message]]\nid = {command}\nname = \"m\"\npoints = []"
        ));
        assert!(error.starts_with("p.toml:3: ") && error.contains("not a read command"), "{error}");
    }
}

#[test]
fn an_impossible_framing_is_refused() {
    for (key, expected) in [
        ("sync = []\nchecksum = 'sum8'", "at least one byte"),
        ("id = { byte = 1 }", "overlap"),
        ("length = { byte = 4, size = 5 }", "1 to 4"),
        ("header = 4", "must hold"),
        ("checksum_from = 9", "beyond the header"),
    ] {
        let error = error(&format!("protocol = \"frame\"\n[frame]\n{key}"));
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_wrong_modbus_point_is_named_with_its_line() {
    for (keys, expected) in [
        ("registers = [1], type = 'u32'", "takes 2 register(s)"),
        ("registers = [65536], type = 'u16'", "a register is 65536, but must be 0 to 65535"),
        ("registers = [65535], type = 'text', length = 4", "takes 2 register(s)"),
        ("registers = [32064, 2], type = 'i32'", "for 2 from 32064 write [32064, 32065]"),
        ("registers = [7, 1], type = 'u16'", "for 1 from 7 write [7]"),
        ("registers = [30000, 15], type = 'text'", "write [30000] and length = 30"),
        ("registers = [400101], type = 'u16'", "address, 100, with table = \"holding\""),
        ("registers = [1], type = 'u16', factor = { big = 10 }", "no [[variant]] \"big\""),
        ("registers = [1], value = 'ok'", "is not read from the device"),
        ("byte = 1, type = 'u16'", "byte is only for"),
        ("type = 'u16'", "missing key `registers`"),
        ("registers = [1], type = 'u16', table = 'coil'", "expected `holding` or `input`"),
        ("registers = [1], type = 'u16', exponent = 'sf'", "choices are ok, a"),
        ("registers = [1], type = 'u16', deadband = -1", "must be 0 or more"),
        ("registers = [1], type = 'u16', write = { min = 5, max = 1 }", "min <= safe <= max"),
        (
            "registers = [1], type = 'u16', table = 'input', write = { min = 0, max = 1 }",
            "cannot be written",
        ),
        ("sum = ['ok', '-oc']", "\"oc\" is no earlier point"),
        ("sum = ['ok'], scale = 2", "a sum has no"),
    ] {
        let error = error(&format!(
            "protocol = 'modbus'\n[[message]]\nid = 1\nname = 'm'\npoints = [\n\
             {{ name = 'ok', registers = [0], type = 'u16' }},\n{{ name = 'a', {keys} }},\n]"
        ));
        assert!(error.starts_with("p.toml:7: ") && error.contains(expected), "{error}");
    }
}

#[test]
fn a_writable_point_keeps_its_limits() {
    let text = "protocol = 'modbus'\n[[message]]\nid = 1\nname = 'battery'\npoints = [\
        { name = 'limit', registers = [900], type = 'u16', unit = 'A', write = { min = 0, max = 100, safe = 20 } }]";
    let limits = Profile::parse(&Source::new("", "", text)).unwrap().messages[0].points[0].write;
    assert_eq!(
        limits.map(|it| (it.min, it.max, it.safe)),
        Some((0.into(), 100.into(), Some(20.into())))
    );
}

#[test]
fn a_profile_replaces_adds_to_and_takes_from_the_one_that_it_extends() {
    let text = "extends = 'eastron-sdm230'\nwithout = ['demand']\n\
        [[message]]\nname = 'power'\ntopic = 'meter'\nwithout = ['voltage']\npoints = [\
        { name = 'extra', registers = [98], type = 'u16' }, { name = 'current', registers = [99], type = 'u16' }]";
    let profile = Profile::parse(&Source::new("", "", text)).unwrap();
    let [power, _energy] = profile.spoken() else { panic!("{profile:?}") };
    let (first, last) = (&power.points[0], power.points.last().unwrap());
    assert_eq!((profile.baud, power.id, &*power.topic), (Some(2400), 1, "meter"));
    assert_eq!((&*first.point.name, &*last.point.name), ("current", "extra"));
    assert_eq!(first.fields[0].registers, [Register { table: Table::Input, address: 99 }]);
}

#[test]
#[expect(clippy::disallowed_methods, reason = "a circle needs a file")]
fn a_wrong_extension_is_named_with_its_line() {
    for (text, expected) in [
        ("\nextends = 'eastron-sdm12'", "did you mean \"eastron-sdm120\"?"),
        ("\nextends =\u{A0}'ems'", "no-break space"),
        ("extends = 'ems'\nprotocol = 'can'", "has another protocol"),
        ("extends = 'ems'\nwithout = ['heat']", "there is no message \"heat\""),
        ("extends = 'ems'\nmessage = [{ name = 'new' }]", "missing key `id`"),
        ("extends = 'ems'\nmessage = [{ name = 'alarm', without = ['x'] }]", "has no point \"x\""),
    ] {
        let error = error(text);
        assert!(error.starts_with("p.toml:2: ") && error.contains(expected), "{error}");
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("a.toml"), "extends = 'a.toml'").unwrap();
    assert!(load("a.toml", folder.path()).unwrap_err().to_string().contains("in a circle"));
}

#[test]
fn what_passes_a_limit_is_refused() {
    let message = |id| format!("[[message]]\nid = {id}\nname = 'm{id}'\n");
    let many: String = (0..5000).map(message).collect();
    assert!(error(&format!("protocol = 'can'\n{many}")).contains("at most 4096 messages"));
    let points = "{ name = 'a' },".repeat(5000);
    assert!(
        error(&format!("protocol = 'can'\n{}points = [{points}]", message(1)))
            .contains("at most 4096 points")
    );
    let labels = (0..2000).map(|raw| format!("{raw} = 'label'")).collect::<Vec<_>>().join(",");
    let first =
        format!("points = [{{ name = 'a', byte = 0, type = 'u16', labels = {{ {labels} }} }}]");
    let copies: String = (1..4000).map(|id| message(id) + "like = 'm0'\n").collect();
    assert!(
        error(&format!("protocol = 'can'\n{}{first}\n{copies}", message(0))).contains("32 MiB")
    );
    assert!(error(&format!("ignore = {}", "[".repeat(100_000))).starts_with("p.toml:1: "));
}
