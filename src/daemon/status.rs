//! Takes the status snapshot, and serves it over HTTP.

use std::rc::Rc;

use super::gateway::Gateway;
use super::reload;
use crate::clock;
use crate::config::{Config, Http};
use crate::history::chart::Present;
use crate::status::history::Archive;
use crate::status::{CertificateStatus, Power, Status, http, problems, queues};

impl Gateway {
    /// The pipeline's status, with what the drivers know and what follows from it all.
    pub fn status(&self) -> Status {
        let (now, config) = (clock::now(), self.config());
        let mut status = Status::from(self.pipeline.borrow_mut().status(now));
        if let Some(site) = self.site.get() {
            site.add_status(&mut status, &config, now);
        }
        status.certificates = CertificateStatus::all(&config);
        status.reload = self.reload_status.borrow().clone();
        status.http = self.http_status.borrow().upgrade().map(|http| http.borrow().clone());
        let topic_of = |device: &str, message: usize| {
            let device = config.devices.iter().position(|it| it.name == device)?;
            Some(&*config.topics[*config.routes[device].get(message)?].name)
        };
        for monitor in self.intakes.monitors() {
            status.buses.push(monitor.borrow().bus_status(now));
            status.devices.extend(monitor.borrow().device_statuses(&topic_of, now));
        }
        status
            .devices
            .sort_by_key(|it| config.devices.iter().position(|known| known.name == it.name));
        status.power = Power::of(&config, &status.devices);
        status.queues.extend(queues::of_lists(&status.topics));
        status.queues.extend(self.pipeline.borrow().control().queues(now));
        if let Some(home) = self.home.get()
            && config.home_assistant.is_some()
        {
            status.home_assistant = Some(home.status());
            status.queues.push(home.queue(now));
        }
        let dropped = self.pipeline.borrow_mut().job_inbox().dropped;
        if let Some((manage, queue)) = self.jobs.status(&config, dropped) {
            status.manage = Some(manage);
            status.queues.push(queue);
        }
        status.problems = problems::find(&status);
        status
    }

    fn archive(&self) -> Archive {
        let present = Present { run: self.pipeline.borrow().run(), unix_ms: clock::unix_ms() };
        Archive { config: Config::clone(&self.config()), present }
    }

    /// Runs the HTTP server whenever the configuration has one. This future never completes.
    pub async fn serve_http(self: Rc<Self>) {
        let serve = async |config: &Http| {
            let (gateway, reader, counters) = (self.clone(), self.clone(), Rc::default());
            self.http_status.replace(Rc::downgrade(&counters));
            let sources = http::Sources {
                snapshot: Box::new(move || gateway.status()),
                archive: Box::new(move || reader.archive()),
            };
            http::serve(config, sources, counters).await;
        };
        reload::restart_on_change(self.config.subscribe(), |it| it.http.clone(), serve).await;
    }
}
