//! Downloads an update over HTTPS. What has come stays on the flash, so a cut costs only the rest.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Request, Response, StatusCode, Uri, header};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::time::timeout;

use super::{Failure, Worker};
use crate::config::{BrokerUrl, Storage, read_regular};
use crate::manage::job::Update;
use crate::manage::store::DOWNLOAD;
use crate::model::Backoff;
use crate::observe::plan_size;
use crate::source::sha256_of_file;
use crate::storage::{Disk, unless_gone};
use crate::{clock, mqtt, tls};

const SILENCE_TIMEOUT: Duration = Duration::from_mins(1);
const MAX_REDIRECTS: usize = 5;
/// It is given up after this many tries in a row that bring nothing, while the broker is in reach.
const MAX_IDLE_TRIES: u32 = 6;
/// A server that cannot resume, or a file that a power cut has torn, makes it begin again.
const MAX_BEGINNINGS: u32 = 3;
/// This much is gathered for each write and sync, and is the most that a power cut costs.
const WRITE_BYTES: usize = 256 << 10;
/// About what TLS and TCP/IP add, in parts of a hundred.
const OVERHEAD_PERCENT: u64 = 8;

/// Why a try has ended before the file was whole.
enum TryError {
    /// Another try may get further.
    Passing(Failure),
    Final(Failure),
}

impl<E: Into<Failure>> From<E> for TryError {
    fn from(error: E) -> Self {
        Self::Passing(error.into())
    }
}

/// One download, across its tries.
struct Download<'a> {
    worker: &'a Worker<'a>,
    update: &'a Update,
    tls: Arc<ClientConfig>,
    /// The bytes that are on the flash.
    stored: u64,
    beginnings: u32,
}

impl Worker<'_> {
    /// Leaves the whole file in the store, with the hash that the job gives.
    pub(super) async fn download(&self, id: u64, update: &Update) -> Result<(), Failure> {
        let config = self.gateway.config();
        let broker_ca = config.uplink.as_ref().and_then(|it| it.broker.files.ca.clone());
        let reserve = config.storage.reserve_bytes;
        let prepare = self.on_disk(move |disk| {
            let tls = tls::download_config(broker_ca.and_then(|it| read_regular(&it)).as_deref())?;
            let stored = disk.open()?.into_iter().find(|(name, _)| name == DOWNLOAD);
            let space = disk.space()?;
            let reserve = reserve.unwrap_or(Storage::default_reserve(space.total));
            Ok((tls, stored.map_or(0, |(_, size)| size), space.free.saturating_sub(reserve)))
        });
        let (tls, stored, free) = prepare.await?;
        // The installer makes a copy. A disk that filled up would evict the backlog.
        let needed = update.size.saturating_mul(2).saturating_sub(stored);
        if needed > free {
            let (needed, free) = (plan_size(needed), plan_size(free));
            return Err(format!("it needs {needed} of the disk, which can spare {free}").into());
        }
        let detail = format!("downloading {}", plan_size(update.size.saturating_sub(stored)));
        self.report_progress(id, "update", &detail).await;
        Download { worker: self, update, tls, stored, beginnings: 0 }.run().await
    }
}

impl Download<'_> {
    async fn run(mut self) -> Result<(), Failure> {
        let mut backoff = Backoff::new(Duration::from_secs(1), SILENCE_TIMEOUT, clock::random()?);
        let mut idle_tries = 0;
        let mut may_be_torn = self.stored > 0;
        loop {
            if self.stored >= self.update.size {
                if self
                    .worker
                    .on_disk(|disk| Ok(sha256_of_file(&disk.path().join(DOWNLOAD))?))
                    .await?
                    == self.update.sha256
                {
                    return Ok(());
                }
                if !std::mem::take(&mut may_be_torn) {
                    return Err("the file does not have the SHA-256 that the job gives".into());
                }
                self.begin_again().await?;
            }
            self.check_budget()?;
            let before = self.stored;
            let why = match self.try_once().await {
                Ok(()) => continue,
                Err(TryError::Final(why)) => return Err(why),
                Err(TryError::Passing(why)) => explain(&*why),
            };
            if self.stored > before {
                idle_tries = 0;
                backoff.reset();
            }
            log::info!("jobs: the download has stopped at {} bytes: {why}", self.stored);
            // An outage of the whole link is waited out, however long it lasts.
            let pipeline = &self.worker.gateway.pipeline;
            pipeline.until(|it| it.hears_jobs().then_some(())).await;
            idle_tries += 1;
            if idle_tries > MAX_IDLE_TRIES {
                return Err(format!("the download keeps failing: {why}").into());
            }
            tokio::time::sleep(backoff.next_pause()).await;
        }
    }

    fn check_budget(&self) -> Result<(), Failure> {
        let budget = self.worker.gateway.pipeline.borrow_mut().budget(clock::now());
        let rest = self.update.size - self.stored;
        let needed = rest + rest / 100 * OVERHEAD_PERCENT;
        match budget.room_this_month() {
            Some(room) if needed > room => {
                let (needed, room) = (plan_size(needed), plan_size(room));
                Err(format!("it needs {needed}, but uplink.budget has {room} left this month")
                    .into())
            }
            _ => Ok(()),
        }
    }

    async fn begin_again(&mut self) -> Result<(), Failure> {
        self.beginnings += 1;
        if self.beginnings > MAX_BEGINNINGS {
            return Err("the download keeps being cut, and the server cannot resume it".into());
        }
        self.worker.on_disk(|disk| Ok(unless_gone(disk.remove(DOWNLOAD))?)).await?;
        self.stored = 0;
        self.check_budget()
    }

    /// Asks for the rest of the file, and follows redirects. No error quotes the URL, which may hold
    /// a token.
    async fn try_once(&mut self) -> Result<(), TryError> {
        let wrong_url = || TryError::Final("its URL is not like https://host/path".into());
        let mut url = self.update.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let uri: Uri = url.parse().map_err(|_| wrong_url())?;
            let authority = uri.authority().filter(|_| uri.scheme_str() == Some("https"));
            let authority = authority.ok_or_else(wrong_url)?;
            let host = authority.host().trim_matches(['[', ']']).to_owned();
            let server = BrokerUrl { tls: true, host, port: authority.port_u16().unwrap_or(443) };
            let (tls, counter) = (Some(self.tls.clone()), Some(self.worker.ip_counter.clone()));
            let open = mqtt::open_stream(&server, SILENCE_TIMEOUT, tls, Rc::default(), counter);
            let stream = timeout(SILENCE_TIMEOUT, open).await??;
            let request = Request::get(uri.path_and_query().map_or("/", |it| it.as_str()))
                .header(header::HOST, authority.as_str())
                .header(header::USER_AGENT, concat!("ampgate/", env!("CARGO_PKG_VERSION")))
                .header(header::RANGE, format!("bytes={}-", self.stored))
                .body(Full::<Bytes>::default())?;
            let builder = hyper::client::conn::http1::Builder::new();
            let (mut sender, connection) = builder.handshake(TokioIo::new(stream)).await?;
            let exchange = async {
                let response = timeout(SILENCE_TIMEOUT, sender.send_request(request)).await??;
                self.take_response(response).await
            };
            // The connection's errors reach the response too, after the bytes that came before them.
            let drive = async {
                let _ = connection.await;
                std::future::pending().await
            };
            let location = tokio::select! {
                location = exchange => location?,
                never = drive => never,
            };
            url = match location {
                None => return Ok(()),
                Some(path) if path.starts_with('/') => format!("https://{authority}{path}"),
                Some(location) => location,
            };
        }
        Err(TryError::Final("the server redirects again and again".into()))
    }

    /// Stores the body, or returns where the server redirects to.
    async fn take_response(
        &mut self,
        response: Response<Incoming>,
    ) -> Result<Option<String>, TryError> {
        let text = |name| response.headers().get(name).and_then(|it| it.to_str().ok());
        let status = response.status();
        let answer = || Failure::from(format!("the server answers {status}"));
        let size = match status {
            _ if status.is_redirection() => {
                let location = text(header::LOCATION).ok_or_else(|| TryError::Final(answer()))?;
                return Ok(Some(location.to_owned()));
            }
            StatusCode::PARTIAL_CONTENT => {
                let range = text(header::CONTENT_RANGE).unwrap_or_default();
                if !range.starts_with(&format!("bytes {}-", self.stored)) {
                    return Err(TryError::Final("the server sends another part than asked".into()));
                }
                range.rsplit('/').next()
            }
            StatusCode::OK => {
                if self.stored > 0 {
                    self.begin_again().await.map_err(TryError::Final)?;
                }
                text(header::CONTENT_LENGTH)
            }
            StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => {
                return Err(answer().into());
            }
            _ if status.is_server_error() => return Err(answer().into()),
            _ => return Err(TryError::Final(answer())),
        };
        if let Some(size) = size.and_then(|it| it.parse::<u64>().ok())
            && size != self.update.size
        {
            let why = format!("the server's file has {size} bytes, and not {}", self.update.size);
            return Err(TryError::Final(why.into()));
        }
        self.take_body(response.into_body()).await.map(|()| None)
    }

    async fn take_body(&mut self, mut body: Incoming) -> Result<(), TryError> {
        let mut buffer = Vec::new();
        let outcome = loop {
            let missing = self.update.size - self.stored - buffer.len() as u64;
            if missing == 0 {
                break Ok(());
            }
            let data = match timeout(SILENCE_TIMEOUT, body.frame()).await {
                Ok(Some(Ok(frame))) => frame.into_data().unwrap_or_default(),
                Ok(Some(Err(error))) => break Err(error.into()),
                Ok(None) => break Err("the server has ended it early".into()),
                Err(_) => break Err("the server has gone silent".into()),
            };
            buffer.extend_from_slice(&data[..data.len().min(missing as usize)]);
            if buffer.len() >= WRITE_BYTES {
                self.store(std::mem::take(&mut buffer)).await?;
            }
        };
        self.store(buffer).await?;
        outcome
    }

    async fn store(&mut self, bytes: Vec<u8>) -> Result<(), TryError> {
        let offset = self.stored;
        let write = self.worker.on_disk(move |disk| {
            disk.write(DOWNLOAD, offset, &bytes)?;
            disk.sync(DOWNLOAD)?;
            Ok(offset + bytes.len() as u64)
        });
        self.stored = write.await.map_err(TryError::Final)?;
        Ok(())
    }
}

fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    match tls::cause(error) {
        Some(error) => tls::explain(error, tls::Peer::Server),
        None => error.source().unwrap_or(error).to_string(),
    }
}
