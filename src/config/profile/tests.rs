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
        ("sync = []", "at least one byte"),
        ("id = { byte = 1 }", "overlap"),
        ("length = { byte = 4, size = 5 }", "1 to 4"),
        ("header = 4", "must hold"),
        ("checksum_from = 9", "beyond the header"),
    ] {
        let error = error(&format!("protocol = \"frame\"\n[frame]\n{key}"));
        assert!(error.contains(expected), "{error}");
    }
}
