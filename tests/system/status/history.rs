//! The page's history, as JSON, as CSV and in Chromium.

use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use super::{Gateway, HTTP, device, endpoint, hybrid};
use crate::support::devices::{Scripted, plain_reply};
use crate::support::{Browser, Client, Process, Site, assert_says, curl, eventually, json};

/// 2026-03-02T00:00:00Z
const MONDAY: i64 = 1_772_409_600;
const HOUR: i64 = 3600;
const SUNDAY: i64 = MONDAY - 24 * HOUR;

/// Runs the gateway from `time` on, and has the device `hybrid` report this power of the sun twice.
fn run_at(site: &Site, time: i64, pv: i64) -> Gateway {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() as i64;
    site.tell_shim("clock", &format!("{} 1", time - now));
    let gateway = Gateway::of(Process::spawn(&mut site.shimmed()));
    let mut sensor = Client::clean(endpoint(site), "hybrid");
    let state =
        json!({"pv": pv, "battery": 1500, "grid": -2000, "load": 700, "soc": 61, "model": "=1+1"});
    for _ in 0..2 {
        sensor.publish("hybrid", &state.to_string());
    }
    gateway
}

/// The hours of the day in which a day's column has values, each with its value.
fn by_hour(column: &Value) -> Vec<(usize, i64)> {
    let steps = column.as_array().unwrap().iter().enumerate();
    let mut hours: Vec<_> =
        steps.filter_map(|(at, it)| Some((at / 30, it.as_f64()? as i64))).collect();
    hours.dedup();
    hours
}

#[test]
fn yesterday_is_shown_with_its_gaps_and_any_point_can_be_downloaded() {
    let site = Site::new("", "");
    // A value that is sent on change must not be drawn on through the time between two runs.
    let report = "report = { 'state/soc' = { on_change = true } }";
    let garage = "[[device]]\nname = 'garage'\nsource = 'garage'\nprofile = 'hybrid.toml'";
    let power = "[power]\ngrid_power = 'hybrid'";
    site.configure_alone(&format!("{HTTP}{}{report}\n{garage}\n{power}", hybrid(&site)));
    run_at(&site, SUNDAY + 10 * HOUR + 60, 3000).process.stop();
    run_at(&site, SUNDAY + 14 * HOUR + 60, 4200).process.stop();
    let gateway = run_at(&site, MONDAY + 12 * HOUR + 60, 900);
    gateway.status_when(|it| it["devices"][0]["silent_seconds"].as_f64() > Some(1.0));
    Client::clean(endpoint(&site), "garage").publish("garage", r#"{"pv": 100}"#);
    let get = |path: &str, from: i64, more: &str| {
        curl(
            &gateway.url(&format!("/history.{path}?from={from}&to={}{more}", from + 24 * HOUR)),
            &[],
        )
    };

    let figures = json(&get("json", SUNDAY, "").body)["figures"].take();
    assert_eq!(by_hour(&figures["pv_power"]["mean"]), [(10, 3000), (14, 4200)]);
    assert_eq!(by_hour(&figures["soc"]["mean"]), [(10, 61), (14, 61)]);
    assert_eq!(figures["grid_power"]["positive_kwh"], 0.0);
    // Today's one value stands until now, so the energies grow as the powers are to each other.
    let today = eventually(|| {
        let today = json(&get("json", MONDAY, "").body)["figures"].take();
        (today["grid_power"]["negative_kwh"].as_f64()? > 0.0002).then_some(today)
    });
    let kwh = |figure: &str, sign: &str| today[figure][sign].as_f64().unwrap();
    let ratio = kwh("battery_power", "positive_kwh") / kwh("grid_power", "negative_kwh");
    assert!((ratio - 0.75).abs() < 0.01, "{ratio}");
    // The garage's share was missing at first, which must not pass for the whole.
    let sun = eventually(|| {
        let (from, to) = (MONDAY + 12 * HOUR, MONDAY + 12 * HOUR + 720);
        let page = curl(&gateway.url(&format!("/history.json?from={from}&to={to}")), &[]);
        Some(json(&page.body)["figures"]["pv_power"].take())
            .filter(|it| it["sources"] == json!([["hybrid", "garage"]]))
    });
    let partial = sun["partial"].as_array().unwrap().iter();
    let means: Vec<_> = partial.map(|at| &sun["mean"][at.as_u64().unwrap() as usize]).collect();
    assert!(!means.is_empty() && means.iter().all(|it| **it == 900.0), "{sun}");
    assert_says(&get("csv", SUNDAY, "&device=hybrid&point=model").body, &[",\"'=1+1\","], &[]);
    assert_eq!(json(&get("json", SUNDAY, "&device=absent&point=p").body)["mean"], json!([]));
    assert_eq!([get("csv", SUNDAY, "").code, get("json", -1, "").code], [400; 2]);

    let browser = Browser::start();
    browser.set_time_zone("Europe/Berlin");
    browser.open(&gateway.url("/"));
    browser.wait_for(".history .period", "Mon 2 Mar");
    browser.click(".history [data-by='-1']:enabled");
    let strokes = "document.querySelector('.flows .sun .line')?.getAttribute('d').match(/M\\d+/g)";
    // In Berlin it was 11:01 and 15:01, and a step has two minutes.
    eventually(|| (browser.evaluate(strokes) == json!(["M330", "M450"])).then_some(()));
    assert_says(
        &browser.text(".history"),
        &["Sun 1 Mar", "Produced", "To the grid", "Charged", "100 %"],
        &[],
    );
    assert_eq!(browser.evaluate("document.querySelector('.history [data-by]').disabled"), true);

    browser.click("[data-point='pv_power']");
    browser.click("dialog [data-by='-1']:enabled");
    browser.wait_for("dialog .readout", "lowest 3000 W, highest 4200 W");
    let link = browser.evaluate("document.querySelector('dialog .download').href");
    let download = curl(link.as_str().unwrap(), &[]);
    let values: Vec<&str> =
        download.body.lines().map(|row| row.split(',').nth(9).unwrap()).collect();
    assert_eq!(values, ["value", "3000", "3000", "4200", "4200"]);
    assert_eq!(browser.complaints(), json!([]));
}

#[test]
fn a_clean_restart_keeps_the_history_of_a_value_that_is_sent_on_change() {
    let site = Site::new("", "");
    let point = "{ name = 'pv_power', registers = [7200], type = 'u16', unit = 'W' }";
    site.save_profile("inverter.toml", "modbus", 1, "power", point);
    let _line = Scripted::at(site.path("rs485").to_str().unwrap(), |it, _| plain_reply(it));
    let keys = "poll = '50ms'\ntimeout = '2m'\noffline_after = '2m'\nreport.'*'.on_change = true";
    site.configure_alone(&format!("{HTTP}{}", device("inverter", "rs485", "inverter.toml", keys)));
    let from = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let get = |gateway: &Gateway, path: &str| {
        curl(&gateway.url(&format!("/history.{path}&from={from}&to={}", from + 600)), &[]).body
    };
    let produced = |gateway: &Gateway| {
        json(&get(gateway, "json?"))["figures"]["pv_power"]["positive_kwh"].as_f64()
    };

    let gateway = Gateway::start(&site);
    // At 7200 W this takes two seconds.
    let shown = eventually(|| produced(&gateway).filter(|kwh| *kwh > 0.004));
    let heard = gateway.status_when(|_| true)["devices"][0]["messages"].as_u64().unwrap();
    gateway.status_when(|it| it["devices"][0]["messages"].as_u64() > Some(heard));
    gateway.process.stop();

    // The device is not heard again, so all that is shown is of the first run.
    site.configure_alone(&format!("{HTTP}{}", device("inverter", "absent", "inverter.toml", keys)));
    let gateway = Gateway::start(&site);
    assert!(produced(&gateway) >= Some(shown), "{:?} < {shown}", produced(&gateway));
    assert_eq!(get(&gateway, "csv?device=inverter&point=pv_power").lines().count(), 2);
}
