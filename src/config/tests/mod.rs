mod include;
mod site;
mod writable;

use std::path::Path;

use super::*;

const BOARD: &str = r#"
[gateway]
id = "home-42"
[[bus]]
name = "board"
port = "ttyS1"
[[device]]
name = "ems"
bus = "board"
profile = "ems"
[[device]]
name = "pcs"
bus = "board"
profile = "pcs"
"#;

fn parse(more: &str) -> Result<Config, ConfigError> {
    Config::parse(&Source::new("site.toml", "/etc/site", format!("{BOARD}{more}")))
}

fn topic_of(config: &Config, device: usize, id: u32) -> &Topic {
    let message = config.devices[device].profile.message_index(id).unwrap();
    &config.topics[config.routes[device][message]]
}

#[test]
fn only_the_gateway_id_is_required() {
    let config = Config::parse(&Source::new("", "", "gateway.id = 'a'")).unwrap();
    assert_eq!(config.gateway.data_dir, Path::new("/var/lib/ampgate"));
    let error = Config::parse(&Source::new("empty.toml", "", "")).unwrap_err().to_string();
    assert!(error.starts_with("empty.toml: gateway.id is missing"), "{error}");
}

#[test]
fn relative_paths_start_at_the_files_folder() {
    assert_eq!(parse("").unwrap().buses[0].port, Port::Serial("/etc/site/ttyS1".into()));
}

#[test]
fn the_first_matching_pattern_wins_and_the_profile_decides_the_rest() {
    let config = parse(
        "[[topic]]\nname = 'first'\nmessages = ['ems/0x01', 'pcs/19']\n\
         [[topic]]\nname = 'second'\nmessages = ['*/temperature']\ncount = 3",
    )
    .unwrap();
    let name = |device, id| &*topic_of(&config, device, id).name;
    assert_eq!(
        [name(0, 0x01), name(1, 0x13), name(1, 0x11), name(0, 0x02)],
        ["first", "first", "second", "heartbeat"]
    );
    assert_eq!(topic_of(&config, 1, 0x11).count, 3);
}

#[test]
fn a_star_leaves_real_time_messages_alone_but_a_name_moves_them() {
    let config = parse("[[topic]]\nname = 'all'\nmessages = ['ems/*', 'pcs/alarm']").unwrap();
    assert!(topic_of(&config, 0, 0x0F).realtime);
    assert_eq!(&*topic_of(&config, 0, 0x03).name, "all");
    assert_eq!(&*topic_of(&config, 1, 0x1F).name, "all");
}

#[test]
fn what_is_unused_gets_a_warning() {
    let config =
        parse("[[topic]]\nname = 'temprature'\n[[bus]]\nname = 'spare'\nport = 'x'").unwrap();
    assert!(
        config.warnings[0].contains("\"spare\"") && config.warnings[1].contains("\"temprature\"")
    );
}

#[test]
fn the_last_line_of_each_case_is_named_with_what_would_be_right() {
    let device = "[[device]]\nname = 'x'\n";
    for (text, expected) in [
        ("[uplnk]", "unknown key `uplnk`, expected one of `gateway`, `uplink`"),
        ("[uplink]\nurl = 'broker:1883'", "the URL is not like mqtt://host:1883"),
        ("[uplink]\nurl = 'mqtt://b:99999'", "is not like mqtt://host:1883"),
        (
            "[uplink]\nurl = 'mqtt://b'\nkeep_alive = '2s'",
            "keep_alive is 2s, but must be 5s to 18h",
        ),
        ("[uplink]\nurl = 'mqtt://b'\nprefix = 'a/#'", "without wildcards"),
        ("[uplink]\nurl = 'mqtt://b'\nversion = '4'", "\"4\" is not \"3.1.1\" or \"5\""),
        ("[uplink]\nurl = 'mqtt://b'\nversion = 5", "in quotes"),
        ("[storage]\nmax_size = '1kB'", "max_size is 1000B, but must be 64KiB to 64GiB"),
        ("[uplink]\nurl = 'mqtt://b'\npassword_file = 'p'", "needs a username"),
        ("[uplink]\nurl = 'mqtt://b'\nmax_packet_size = '12'", "a size with its unit"),
        ("[uplink]\nca_file = 'ca.pem'\nurl = 'mqtt://b'", "must start with mqtts://"),
        ("[[topic]]\nname = 'a/b'", "\"a/b\" is not a name"),
        ("[[topic]]\nname = 't'\ncount = 0", "count is 0, but must be 1 to 4096"),
        ("[[topic]]\nname = 't'\nmax_age = 2", "expected a time with its unit"),
        ("[[topic]]\nname = 't'\nmax_age = '5M'", "with its unit in small letters"),
        ("[[device]]\nname = 'x'\nbus = 'board'\nprofile = '~/p.toml'", "~ is not expanded"),
        ("[[topic]]\nname = 't'\nmax_age = 'soon'", "\"soon\" is not a time with its unit"),
        ("[[topic]]\nname = 't'\nmessages = ['emz/*']", "did you mean \"ems\"?"),
        (
            "[[topic]]\nname = 't'\nmessages = ['ems/0x11']",
            "the choices are temperature, heartbeat",
        ),
        ("[[bus]]\nname = 'b'\nport = 'ftp://x'", "is not a port like /dev/ttyS1"),
        ("[[bus]]\nname = 'b'\nport = 'ttyS1'", "\"board\" has this port too"),
        ("[[bus]]\nname = 'b'\nport = 'slcan://x'\nbitrate = 500", "must be one of [10000,"),
        ("[[bus]]\nport = 'x'\nname = 'board'", "a second bus is named \"board\""),
        (&format!("{device}profile = 'bms'\nbus = 'bord'"), "the choices are board"),
        (
            &format!("{device}bus = 'board'\nprofile = 'pylontech-cam'"),
            "did you mean \"pylontech-can\"?",
        ),
        (
            &format!("{device}bus = 'board'\nprofile = 'no.toml'"),
            "/etc/site/no.toml: cannot be read",
        ),
        (
            &format!("{device}profile = 'pylontech-can'\nbus = 'board'"),
            "needs a can:// or slcan:// port",
        ),
        (&format!("{device}bus = 'board'\nprofile = 'ems'"), "uses the id 0x01 too"),
        (&format!("{device}bus = 'board'\nprofile = 'pylontech-rs485'"), "another protocol"),
    ] {
        let error = parse(text).unwrap_err().to_string();
        let line = BOARD.lines().count() + text.lines().count();
        assert!(
            error.starts_with(&format!("site.toml:{line}: ")) && error.contains(expected),
            "{error}"
        );
        let key = text.lines().last().unwrap().split_once('=').map(|(key, _)| key);
        assert!(key.is_none_or(|key| error.contains(&format!("{line} | {key}="))), "{error}");
    }
}

#[test]
fn no_mistake_makes_an_error_repeat_a_secret() {
    let consumer = "[[consumer]]\nname = 'c'\ntopics = ['alarm']\n";
    let webhook = format!("{consumer}http = 'http://h/'\n");
    for text in [
        "[uplink]\nurl = 'mqtt://me:hunter2@b'",
        "[uplink]\nurl = 'mqtt://b'\npassword = 'hunter2'",
        "[uplink]\nurl = 'mqtt://b'\nkeep_alive = '1s' # hunter2",
        "[uplink]\nurl = 'mqtt://b'\nusername = 'u'\npassword_file = 20002",
        "[http]\npassword_hash = hunter2",
        "[http]\npassword_hash = 'hunter2",
        "[http]\nhunter2",
        "[http]\nlisten = 'me:hunter2@0.0.0.0:8080'",
        "[uplink]\nurl = 'mqtt://b'\nkeep_alive = 'hunter2-hunter2-hunter2'",
        &format!("{webhook}next = 'https://h/hooks/hunter2'"),
        "[http]\nhunter2==",
        "[local]\nuser = [{ name = 'a/b', password_hash = 'hunter2' }]",
        "[local]\nuser = 'me:hunter2'",
        "[[bus]]\nname = 'b'\nport = 'x'\ntoken = 'hunter2'",
        &format!("{consumer}exec = 'notify --token hunter2'"),
        &format!("{consumer}exec = ['notify', '--token' 'hunter2']"),
        &format!("{consumer}exec = [\n'notify',\n'--token=hunter2', 20002\n]"),
        &format!("{consumer}http = ['http://h/hunter2']"),
        &format!("{consumer}url = 'http://h/hunter2'"),
        &format!("{webhook}headers = 'Authorization: hunter2'"),
        &format!("{webhook}headers = ['Authorization: hunter2']"),
        &format!("{webhook}headers = {{ X-Key = 20002 }}"),
    ] {
        let error = parse(text).unwrap_err().to_string();
        assert!(!error.contains("hunter2") && !error.contains("20002"), "{error}");
    }
}

#[test]
fn a_table_without_secrets_has_its_faulty_line_quoted() {
    let error = parse("[[topic]]\n# a header, a password\nname = 't'\ncount = 0").unwrap_err();
    assert!(error.to_string().ends_with("| count = 0"), "{error}");
}

#[test]
fn what_cannot_be_seen_in_a_line_is_named() {
    for (text, cause) in [
        ("gateway.id = “home”", "1: at column 14"),
        ("gateway.id = “home”", "curly quotes"),
        ("gateway.id = ‘home’", "curly quotes"),
        ("gateway.id =\u{A0}'home'", "no-break space"),
        ("gateway.id\u{200B} = 'home'", "invisible character"),
        ("g\0a\0", "save the file as UTF-8"),
        ("[bus]\nname = 'b'", "each under a [[header]]"),
        ("[[uplink]]\nurl = 'mqtt://b'", "under a single [header]"),
        ("gateway.id = 'home'\ngateway.data_dir = '~/data'", "2: ~ is not expanded"),
    ] {
        let error = Config::parse(&Source::new("a.toml", "", text)).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn urls_print_as_they_were_meant() {
    for (given, meant) in [
        ("mqtt://b", "mqtt://b:1883"),
        ("mqtts://b.example.com/", "mqtts://b.example.com:8883"),
        ("mqtt://[::1]", "mqtt://[::1]:1883"),
        ("mqtts://[::1]:443", "mqtts://[::1]:443"),
    ] {
        assert_eq!(given.parse::<BrokerUrl>().unwrap().to_string(), meant);
    }
}

#[test]
#[expect(clippy::disallowed_methods, reason = "the bytes come from a file")]
fn a_byte_that_is_not_utf_8_is_an_error_with_its_line_and_hides_no_data_folder() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = "[gateway]\nid = 'haus-süd'\ndata_dir = '/süd'\n";
    std::fs::write(&file, [text.as_bytes(), b"# 40 \xB0C"].concat()).unwrap();
    let error = Config::load(file.path()).unwrap_err().to_string();
    assert!(
        error.ends_with(":4: at column 6, this is not UTF-8; save the file as UTF-8"),
        "{error}"
    );
    assert_eq!(data_dir(file.path()).unwrap(), Path::new("/süd"));
}

#[test]
fn a_poll_plan_that_cannot_fit_gets_a_warning() {
    let warnings = |keys: &str| {
        let meter = "[[bus]]\nname = 'm'\nport = 'x'\n[[device]]\nname = 'm'\nbus = 'm'\nprofile = 'eastron-sdm120'";
        parse(&format!("{meter}\n{keys}")).unwrap().warnings
    };
    assert_eq!(warnings("poll = '1s'"), [""; 0]);
    for keys in ["poll = '300ms'", "poll = '1s'\ngap = '500ms'"] {
        assert!(warnings(keys)[0].contains("the polls on the bus \"m\" cannot fit"), "{keys}");
    }
}

#[test]
fn a_wrong_device_key_is_named_with_what_would_be_right() {
    let meter = "[[bus]]\nname = 'm'\nport = 'x'\n[[device]]\nname = 'm'\nbus = 'm'\nprofile = 'eastron-sdm120'\n";
    for (text, expected) in [
        ("address = 0", "address is 0, but must be 1 to 255"),
        ("keep_alive = true", "has no keep_alive frame"),
        ("report.powr = { on_change = true }", "did you mean \"power\"?"),
        ("report.'power/volts' = { deadband = 1 }", "names no point; the choices are voltage"),
        ("[[device]]\nname = 'n'\nbus = 'm'\nprofile = 'sunspec'", "has the address 1 too"),
        ("[[bus]]\nname = 'n'\nport = 'rtu+tcp://host'", "expected a host and a port"),
    ] {
        let error = parse(&format!("{meter}{text}")).unwrap_err().to_string();
        let (key, _) = text.lines().last().unwrap().split_once('=').unwrap();
        assert!(error.contains(expected) && error.contains(&format!("| {key}=")), "{error}");
    }
}

#[test]
#[expect(clippy::disallowed_methods, reason = "it is found by a file's path")]
fn the_data_folder_is_found_unless_its_own_table_is_broken() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let find = |text: &str| {
        std::fs::write(&file, text).unwrap();
        data_dir(file.path()).ok()
    };
    let found = Some("/data".into());
    assert_eq!(find("[gateway] # ours\nid = 'a'\ndata_dir = '/data'\n[uplink\nurl = '"), found);
    assert_eq!(find("[uplink]\nurl = \n [gateway]\nid = 'a'\ndata_dir = '/data'"), found);
    assert_eq!(find("[gateway]\nid = 'a'\ndata_dir = '/data\n[uplink]"), None);
}
