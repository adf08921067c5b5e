//! Whether the page can be read on a small phone, in Chromium.

use std::process::Command;

use serde_json::json;

use super::{Gateway, HTTP, device, sma};
use crate::support::{
    Browser, Mosquitto, Process, Site, alarm, assert_says, heartbeats, run, self_signed, text,
};

/// The texts whose contrast to what is behind them is below 4.5, which is WCAG's level AA.
const FAINT_TEXTS: &str = r"(() => {
    const rgb = color => color.match(/[\d.]+/g).map(Number);
    const light = color => color.slice(0, 3).map(it => it / 255)
        .map(it => (it <= 0.04045 ? it / 12.92 : ((it + 0.055) / 1.055) ** 2.4))
        .reduce((sum, it, at) => sum + it * [0.2126, 0.7152, 0.0722][at], 0.05);
    const behind = element => {
        const [own, tint] = [getComputedStyle(element), getComputedStyle(element, '::before')];
        const color = rgb(own.backgroundColor)[3] === 0 ? behind(element.parentElement) : rgb(own.backgroundColor);
        const share = tint.position === 'absolute' ? Number(tint.opacity) : 0;
        return color.map((it, at) => it * (1 - share) + rgb(tint.backgroundColor)[at] * share);
    };
    const hasText = it => [...it.childNodes].some(node => node.nodeType === Node.TEXT_NODE);
    return [...document.querySelectorAll('main *')].filter(hasText).filter(it => {
        const style = getComputedStyle(it);
        const ratio = light(rgb(it instanceof SVGElement ? style.fill : style.color)) / light(behind(it));
        return !(Math.max(ratio, 1 / ratio) >= 4.5);
    }).map(it => it.textContent);
})()";

#[test]
fn the_page_is_usable_on_a_small_phone() {
    let browser = Browser::start();
    a_long_device_is_grouped_and_can_be_searched(&browser);
    a_problem_that_comes_moves_nothing(&browser);
    the_last_job_is_shown(&browser);
    assert_eq!(browser.complaints(), json!([]));
}

fn a_long_device_is_grouped_and_can_be_searched(browser: &Browser) {
    let site = Site::new("", "");
    let _server = sma(&site, 7);
    let gateway = Gateway::start(&site);
    gateway.status_when(|it| it["power"]["pv_power"].is_number());
    browser.open(&gateway.url("/"));
    browser.wait_for(".device .main .value:first-child", "pv power3810 W");
    let height = browser.evaluate("document.querySelector('.device').offsetHeight / innerHeight");
    assert!(height.as_f64().unwrap() < 1.5, "{height} screens");

    let group = "[data-key='sma/Inverter (model 101)']";
    browser.click(&format!("{group} summary"));
    browser.wait_for(group, "Hz49.99 Hz");
    browser.open(&gateway.url("/"));
    browser.wait_for(&format!("{group}[open]"), "PhVphA244.0 V");
    assert_says(&browser.text(group), &[], &["SF"]);

    browser.wait_for(".history .totals", "Produced");
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth"), 320);
    for scheme in ["dark", "light"] {
        browser.set_color_scheme(scheme);
        assert_eq!(browser.evaluate(FAINT_TEXTS), json!([]), "{scheme}");
    }

    browser.evaluate(
        "(it => (it.value = 'identity md', it.dispatchEvent(new Event('input', {bubbles: true}))))(document.querySelector('input'))",
    );
    assert_says(&browser.text(".found"), &["SB3.6-1AV-41", "1 found"], &[]);
    browser.open("about:blank");
}

fn a_problem_that_comes_moves_nothing(browser: &Browser) {
    let site = Site::new("", "");
    let (certificate, key) = self_signed(&"localhost");
    site.save("cert.pem", certificate);
    site.save("key.pem", key);
    let local = "[local]\nlisten = '127.0.0.1:0'\ncert_file = 'cert.pem'\nkey_file = 'key.pem'\n";
    site.configure_alone(&format!(
        "{HTTP}{local}{}",
        device("ems", "line", "ems", "offline_after = '2m'")
    ));
    let gateway = Gateway::start(&site);
    gateway.status_when(|it| it["buses"][0]["port"].is_string());
    site.line.write(&[heartbeats(0..1), alarm(0)].concat());
    gateway.status_when(|it| it["devices"][0]["messages"] == 2 && it["problems"] == json!([]));
    browser.open(&gateway.url("/"));
    browser.wait_for(".bar", "All is well");
    browser.wait_for(".certificates", "Expires on ");
    let top = || browser.evaluate("document.querySelector('.device').getBoundingClientRect().top");

    let before = top();
    site.line.write(&alarm(7));
    browser.wait_for(".problems summary", "The device ems reports alarm: 7.");
    assert_eq!(top(), before);

    // With the list open, what has been scrolled to stays where it is.
    site.line.write(&alarm(0));
    browser.wait_for(".bar", "All is well");
    browser.click(".problems summary");
    browser.evaluate("document.querySelector('.device').scrollIntoView()");
    let before = top().as_f64().unwrap();
    site.line.write(&alarm(8));
    browser.wait_for(".problem", "alarm: 8");
    assert!((top().as_f64().unwrap() - before).abs() <= 1.0);

    // So does all that is below it for a reader at the top, and the list scrolls instead.
    site.line.write(&alarm(0));
    browser.wait_for(".bar", "All is well");
    browser.evaluate("scrollTo(0, 0)");
    let before = top();
    site.line.write(&alarm(9));
    browser.wait_for(".problems.cut .problem", "alarm: 9");
    assert_eq!(top(), before);
    browser.click(".bar .badge");
    browser.wait_for(".problems:not(.cut) .problem", "alarm: 9");
    browser.open("about:blank");
}

fn the_last_job_is_shown(browser: &Browser) {
    let mut broker = Mosquitto::start();
    let site = Site::new(&broker.url(), &format!("{HTTP}[manage]\nkeys = ['fleet.pub']"));
    let mut minisign = Command::new("minisign");
    minisign.args(["-G", "-W", "-p", "fleet.pub", "-s", "fleet.key"]).current_dir(site.path(""));
    assert_eq!(Process::spawn(&mut minisign).finish().code, Some(0));
    let gateway = Gateway::start(&site);
    broker.process.logged("home 1 ampgate/home/job");
    browser.open(&gateway.url("/"));
    browser.wait_for(".manage", "No job has come.");
    let key = site.path("fleet.key");
    run(&["job", &broker.url(), "--gateway", "home", "--key", text(&key), "logs"]);
    browser.wait_for(".manage", "Last job: logssucceeded");
    browser.open("about:blank");
}
