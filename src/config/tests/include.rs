//! `include`.

#![expect(clippy::disallowed_methods, reason = "the tests write the included files")]

use crate::config::Config;
use crate::source::Source;

const FLEET: &str = "include = ['site.toml']
    [uplink]
    url = 'mqtt://fleet'
    max_rate = 5
    [[bus]]
    name = 'a'
    port = 'a'
    [[device]]
    name = 'ems'
    bus = 'a'
    profile = 'ems'";

fn with_site(site: &str) -> Result<Config, String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("site.toml"), site).unwrap();
    Config::parse(&Source::new("fleet.toml", folder.path(), FLEET)).map_err(|it| it.to_string())
}

#[test]
fn a_site_adds_keys_and_devices_and_its_values_win() {
    let site = "gateway.id = 'g'\nuplink.max_rate = 7
        device = [{ name = 'pcs', bus = 'a', profile = 'pcs' }]";
    let config = with_site(site).unwrap();
    let uplink = config.uplink.unwrap();
    assert_eq!((&*uplink.broker.url.host, uplink.max_rate), ("fleet", 7));
    assert_eq!([&config.devices[0].name, &config.devices[1].name], ["ems", "pcs"]);
}

#[test]
fn an_error_names_the_file_and_the_line_that_have_it() {
    for (site, words) in [
        ("gateway.id = 'g'\n\nuplink.max_rate = -1", "site.toml:3: max_rate is -1"),
        ("gateway.id = 'g'\n[uplnk]", "site.toml:2: unknown key `uplnk`"),
        ("\n\n[gateway", "site.toml:3: at column 9"),
        ("include = ['site.toml']", "site.toml:1: an included file cannot include"),
        ("gateway.id = 'g'\n[[bus]]\nname = 'a'\nport = 'b'", "site.toml:3: a second bus"),
    ] {
        let error = with_site(site).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
    let missing = Config::parse(&Source::new("fleet.toml", "", FLEET)).unwrap_err().to_string();
    assert!(missing.starts_with("fleet.toml:1: site.toml: cannot be read"), "{missing}");
}
