//! curl, and Chromium through its `WebDriver`.

use std::process::Command;
use std::time::Instant;

use serde_json::{Value, json};

use super::{PATIENCE, Process, json, wait_until};

pub struct Page {
    pub code: u16,
    pub head: String,
    pub body: String,
}

pub fn curl(url: &str, args: &[&str]) -> Page {
    let mut command = Command::new("curl");
    command.args(["--disable", "--silent", "--show-error", "--include", "--noproxy", "*"]);
    let output = command.args(["--max-time", "120"]).args(args).arg(url).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let (head, body) = text
        .split_once("\r\n\r\n")
        .unwrap_or_else(|| panic!("{url}: {}", String::from_utf8_lossy(&output.stderr)));
    Page { code: head[9..12].parse().unwrap(), head: head.to_lowercase(), body: body.to_owned() }
}

pub struct Browser {
    session: String,
    _driver: Process,
}

/// It finds a port that is free on `::1`, and ends if another test has that one on 127.0.0.1.
fn start_driver() -> (Process, u16) {
    for _ in 0..20 {
        let mut driver = Process::spawn(Command::new("chromedriver").arg("--port=0"));
        let started =
            std::iter::from_fn(|| driver.try_line()).find(|it| it.contains("successfully"));
        if let Some(line) = started {
            return (
                driver,
                line.rsplit(' ').next().unwrap().trim_end_matches('.').parse().unwrap(),
            );
        }
    }
    panic!("chromedriver does not start");
}

impl Browser {
    /// With the screen of a small phone.
    pub fn start() -> Self {
        let (driver, port) = start_driver();
        let mut args = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--disable-component-update",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*",
            // So that it ends with its driver.
            "--remote-debugging-pipe",
        ];
        args.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let phone = json!({"deviceMetrics": {"width": 320, "height": 640}});
        let options = json!({"goog:chromeOptions": {"args": args, "mobileEmulation": phone}});
        let mut browser =
            Self { session: format!("http://127.0.0.1:{port}/session"), _driver: driver };
        let session = browser.call("", &json!({"capabilities": {"alwaysMatch": options}}));
        browser.session = format!("{}/{}", browser.session, session["sessionId"].as_str().unwrap());
        browser
    }

    pub fn open(&self, url: &str) {
        self.call("/url", &json!({"url": url}));
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.call("/execute/sync", &json!({"script": format!("return {expression}"), "args": []}))
    }

    /// Until an element that `selector` finds shows `words`.
    #[track_caller]
    pub fn wait_for(&self, selector: &str, words: &str) {
        let (selector, words) = (json!(selector), json!(words));
        let any = format!(
            "[...document.querySelectorAll({selector})].some(it => it.textContent.includes({words}))"
        );
        let deadline = Instant::now() + PATIENCE;
        while self.evaluate(&any) != true {
            assert!(Instant::now() < deadline, "no {words} in {selector}: {}", self.text("body"));
        }
    }

    /// The text of the first element that `selector` finds.
    #[track_caller]
    pub fn text(&self, selector: &str) -> String {
        let text =
            self.evaluate(&format!("document.querySelector({}).textContent", json!(selector)));
        text.as_str().unwrap().to_owned()
    }

    /// Waits for an element that `selector` finds, and clicks it.
    #[track_caller]
    pub fn click(&self, selector: &str) {
        let click =
            format!("(it => (it?.click(), !!it))(document.querySelector({}))", json!(selector));
        wait_until(|| self.evaluate(&click) == true);
    }

    /// Does `meanwhile` in another tab, and comes back.
    pub fn leave(&self, meanwhile: impl FnOnce()) {
        let ours = json(&curl(&format!("{}/window", self.session), &[]).body)["value"].take();
        let other = self.call("/window/new", &json!({"type": "tab"}));
        self.call("/window", &json!({"handle": other["handle"]}));
        meanwhile();
        self.call("/window", &json!({"handle": ours}));
    }

    pub fn set_time_zone(&self, zone: &str) {
        let command =
            json!({"cmd": "Emulation.setTimezoneOverride", "params": {"timezoneId": zone}});
        self.call("/goog/cdp/execute", &command);
    }

    pub fn set_color_scheme(&self, scheme: &str) {
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
        self.call(
            "/goog/cdp/execute",
            &json!({"cmd": "Emulation.setEmulatedMedia", "params": features}),
        );
    }

    /// Script errors, failed loads and breaches of the content security policy.
    pub fn complaints(&self) -> Value {
        self.call("/se/log", &json!({"type": "browser"}))
    }

    fn call(&self, path: &str, body: &Value) -> Value {
        let page = curl(&format!("{}{path}", self.session), &["--data", &body.to_string()]);
        assert_eq!(page.code, 200, "{}", page.body);
        json(&page.body)["value"].take()
    }
}

impl Drop for Browser {
    /// Ending the session removes the browser's profile.
    fn drop(&mut self) {
        let args = ["--silent", "--noproxy", "*", "--max-time", "30", "--request", "DELETE"];
        let _ = Command::new("curl").args(args).arg(&self.session).output();
    }
}
