//! Serves the status page, `/metrics` and `/healthz`. Nothing here can change the gateway.
//!
//! It shares its thread with telemetry, so all that a client can ask for is bounded: connections
//! in number, rate and time, requests in size, and snapshots in their share of the thread. While
//! nobody is connected it has no timer.

mod auth;
mod history;
mod host;
mod response;
mod routes;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio_rustls::TlsAcceptor;

use self::routes::Routes;
use crate::clock;
use crate::config::{Http, Listen};
use crate::model::Uptime;
use crate::net::{self, Stream};
use crate::status::Status;
use crate::status::history::Archive;

/// One more pushes out the oldest, so idle connections cannot keep a health check waiting.
const MAX_CONNECTIONS: usize = 32;
/// The pause after each new connection. Further ones wait in the kernel's queue.
const ACCEPT_PAUSE: Duration = Duration::from_millis(5);
/// The same with TLS, whose handshake is the most work that a stranger can ask of this thread.
const TLS_ACCEPT_PAUSE: Duration = Duration::from_millis(25);
/// The time limit of a whole connection, which carries one request.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 16 << 10;
const CERTIFICATE_RETRY: Duration = Duration::from_secs(2);

/// The HTTP server's address, and its counts since it started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HttpStatus {
    /// The address that it listens on. `None` while the port cannot be opened.
    pub listening: Option<String>,
    pub requests: u64,
    /// Requests with a wrong password or host.
    pub refused: u64,
    /// Connections that were too slow, too large, malformed or too many.
    pub cut_off: u64,
}

struct Server {
    tls: Option<TlsAcceptor>,
    routes: Routes,
    status: Rc<RefCell<HttpStatus>>,
}

/// Takes a snapshot of the gateway's status each time that it is called.
pub type SnapshotSource = Box<dyn Fn() -> Status>;

/// Gives what is needed to read the history as it is now.
pub type ArchiveSource = Box<dyn Fn() -> Archive>;

/// Where the server gets what it shows.
pub struct Sources {
    pub snapshot: SnapshotSource,
    pub archive: ArchiveSource,
}

/// Serves, and counts in `status`, until the future is dropped. That closes the port and every
/// connection.
pub async fn serve(config: &Http, sources: Sources, status: Rc<RefCell<HttpStatus>>) {
    let tls = acceptor(config).await;
    let listener = match listen(&config.listen).await {
        Ok(listener) => listener,
        Err(error) => return log::error!("http: cannot listen: {error}"),
    };
    status.borrow_mut().listening = listener.local_addr().ok().map(|it| it.to_string());
    let pause = if config.tls.is_some() { TLS_ACCEPT_PAUSE } else { ACCEPT_PAUSE };
    let routes = Routes::new(config, sources, status.clone());
    let server = Rc::new(Server { tls, routes, status });
    let (mut tasks, mut by_age) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
    loop {
        let socket = net::accept(&listener).await;
        while tasks.try_join_next().is_some() {}
        by_age.retain(|task| !task.is_finished());
        if by_age.len() == MAX_CONNECTIONS
            && let Some(oldest) = by_age.pop_front()
        {
            oldest.abort();
            server.status.borrow_mut().cut_off += 1;
        }
        by_age.push_back(tasks.spawn_local(server.clone().serve_connection(socket)));
        tokio::time::sleep(pause).await;
    }
}

/// Waits for certificate files that could not be used at the start.
async fn acceptor(config: &Http) -> Option<TlsAcceptor> {
    let settings = &config.tls.as_ref()?.config;
    if let Err(error) = settings.get() {
        log::error!("http: {error}; there is no status page until this is mended");
    }
    loop {
        if let Ok(settings) = settings.get() {
            return Some(settings.into());
        }
        tokio::time::sleep(CERTIFICATE_RETRY).await;
    }
}

async fn listen(listen: &Listen) -> io::Result<TcpListener> {
    match listen {
        Listen::At(address) => Ok(net::listen("http", *address).await),
        Listen::On(listener) => TcpListener::from_std(listener.try_clone()?),
    }
}

impl Server {
    async fn serve_connection(self: Rc<Self>, socket: TcpStream) {
        let deadline = Cell::new(clock::now() + CONNECTION_TIMEOUT);
        let timeout = async {
            while clock::now() < deadline.get() {
                clock::sleep_until(Some(deadline.get())).await;
            }
        };
        let outcome = tokio::select! {
            outcome = self.exchange(socket, &deadline) => outcome,
            () = timeout => Err(io::ErrorKind::TimedOut.into()),
        };
        if let Err(error) = outcome {
            log::debug!("http: a connection is cut off: {error}");
            self.status.borrow_mut().cut_off += 1;
        }
    }

    async fn exchange(&self, socket: TcpStream, deadline: &Cell<Uptime>) -> io::Result<()> {
        let peer = socket.peer_addr()?.ip();
        let stream: Box<dyn Stream> = match &self.tls {
            Some(tls) => Box::new(Box::pin(tls.accept(socket)).await?),
            None => Box::new(socket),
        };
        let answer = service_fn(|request: hyper::Request<_>| async move {
            Ok::<_, Infallible>(self.routes.answer(&request.into_parts().0, peer, deadline).await)
        });
        let mut builder = http1::Builder::new();
        builder.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_BYTES);
        builder.serve_connection(TokioIo::new(stream), answer).await.map_err(io::Error::other)
    }
}
