//! Runs the requests for history on another thread. One chart and one download are read at a time,
//! which bounds the memory, and keeps a slow download from holding up the charts.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::StatusCode;
use hyper::body::Frame;
use hyper::header::CONTENT_DISPOSITION;
use tokio::sync::{Mutex, mpsc};
use tokio::task::spawn_blocking;

use super::ArchiveSource;
use super::response::{Response, ok, plain_text, whole, with};
use crate::status::history::Request;

/// A download is passed to its connection in pieces of this size, one at a time.
const PIECE_BYTES: usize = 32 << 10;

/// Answers `/history.json` and `/history.csv`.
pub struct HistoryRoutes {
    source: ArchiveSource,
    /// The reading thread holds each lock, so it lasts even if the client has gone.
    chart_turn: Arc<Mutex<()>>,
    download_turn: Arc<Mutex<()>>,
}

impl HistoryRoutes {
    pub fn new(source: ArchiveSource) -> Self {
        Self { source, chart_turn: Arc::default(), download_turn: Arc::default() }
    }

    pub async fn chart(&self, request: Request) -> Response {
        let turn = self.chart_turn.clone().lock_owned().await;
        let archive = (self.source)();
        let read = spawn_blocking(move || {
            let _turn = turn;
            archive.json(&request).map_err(|error| error.to_string())
        });
        match read.await.unwrap_or_else(|error| Err(error.to_string())) {
            Ok(json) => ok("application/json", whole(json)),
            Err(why) => plain_text(
                StatusCode::INTERNAL_SERVER_ERROR,
                format!("The history cannot be read: {why}.\n"),
            ),
        }
    }

    pub async fn download(&self, request: Request) -> Response {
        let Some(subject) = request.subject.clone() else {
            return plain_text(StatusCode::BAD_REQUEST, "Give `device` and `point`.\n");
        };
        let turn = self.download_turn.clone().lock_owned().await;
        let archive = (self.source)();
        let (sender, mut receiver) = mpsc::channel(1);
        spawn_blocking(move || {
            let _turn = turn;
            let mut out = BufWriter::with_capacity(PIECE_BYTES, Pieces(sender.clone()));
            if let Err(error) = archive.write_csv(&request, &subject, &mut out) {
                // This breaks the connection, so that a part is not taken for the whole.
                let _ = sender.blocking_send(Err(io::Error::other(error)));
            }
        });
        let body = StreamBody::new(stream::poll_fn(move |cx| receiver.poll_recv(cx)));
        with(ok("text/csv; charset=utf-8", body.boxed()), CONTENT_DISPOSITION, "attachment")
    }
}

/// Passes what is written to the connection, and waits while that is slow.
struct Pieces(mpsc::Sender<io::Result<Frame<Bytes>>>);

impl Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = Frame::data(Bytes::copy_from_slice(bytes));
        self.0.blocking_send(Ok(piece)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
