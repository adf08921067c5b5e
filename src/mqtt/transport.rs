//! The socket to a broker, with or without TLS.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use rustix::net::sockopt;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::{TcpSocket, TcpStream, lookup_host};

use super::connection::Buffers;
use super::ip_counter::{IpCounter, SocketMeter};
use crate::clock;
use crate::config::{Broker, BrokerUrl};
use crate::net::{self, Stream};

const READ_BYTES: usize = 4 << 10;
/// How long the broker has to close its end after our DISCONNECT.
const LINGER: Duration = Duration::from_secs(1);

/// Connects as [`Transport::open`] does. A download uses this too, so that its bytes are counted.
pub async fn open_stream(
    url: &BrokerUrl,
    ack_timeout: Duration,
    tls: Option<Arc<rustls::ClientConfig>>,
    bytes: Rc<Cell<u64>>,
    ip_counter: Option<Rc<IpCounter>>,
) -> io::Result<Box<dyn Stream>> {
    let host = url.host.as_str();
    let connected = connect(url, ip_counter.as_ref()).await;
    let (socket, meter) = connected.map_err(|error| net::explain(error, host))?;
    let socket = net::tuned(socket);
    // The pings keep the connection alive, and the kernel's probes would cost bytes.
    sockopt::set_socket_keepalive(&socket, false)?;
    // The kernel sees each segment acknowledged, so it can tell a dead link from a slow one in
    // the middle of a large packet, where the watchdog must be patient.
    sockopt::set_tcp_user_timeout(&socket, ack_timeout.as_millis() as u32)?;
    let stream: Box<dyn Stream> = Box::new(Counted { socket, bytes, meter });
    let Some(tls) = tls else { return Ok(stream) };
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    Ok(Box::new(tokio_rustls::TlsConnector::from(tls).connect(name, stream).await?))
}

/// An open socket to a broker. Call [`Self::transfer`] in a loop to move bytes both ways.
pub struct Transport(Box<dyn Stream>);

impl Transport {
    /// Adds to `bytes` all that passes the socket, either way, and to `ip_counter` what that costs.
    pub async fn open(
        broker: &Broker,
        tls: Option<Arc<rustls::ClientConfig>>,
        bytes: Rc<Cell<u64>>,
        ip_counter: Option<Rc<IpCounter>>,
    ) -> io::Result<Self> {
        open_stream(&broker.url, broker.ack_timeout, tls, bytes, ip_counter).await.map(Self)
    }

    /// Writes and reads at the same time. Returns when bytes have been read (true) or when the
    /// output has been written (false). It is cancel-safe.
    pub async fn transfer(&mut self, buffers: &mut Buffers) -> io::Result<bool> {
        let had_output = !buffers.output.is_empty();
        poll_fn(|context| {
            // A broker that has closed may have said why, so that error is left to the read.
            if let Poll::Ready(Err(error)) = self.poll_send(&mut buffers.output, context)
                && error.kind() == io::ErrorKind::TimedOut
            {
                return Poll::Ready(Err(error));
            }
            if had_output && buffers.output.is_empty() {
                return Poll::Ready(Ok(false));
            }
            if buffers.is_reading_paused {
                return Poll::Pending;
            }
            buffers.input.reserve(READ_BYTES);
            Poll::Ready(match ready!(pin!(self.0.read_buf(&mut buffers.input)).poll(context))? {
                0 => Err(io::ErrorKind::UnexpectedEof.into()),
                _ => Ok(true),
            })
        })
        .await
    }

    /// Writes the rest of the output, and waits a moment for the broker to close. To close first,
    /// with input unread, would reset the connection, and the broker might miss our last packets.
    pub async fn close(mut self, buffers: &mut Buffers) {
        let finish = async {
            poll_fn(|context| self.poll_send(&mut buffers.output, context)).await?;
            poll_fn(|context| Pin::new(&mut self.0).poll_shutdown(context)).await?;
            while self.transfer(buffers).await? {
                buffers.input.clear();
            }
            io::Result::Ok(())
        };
        // The connection is over, however that ends.
        let _ = tokio::time::timeout(LINGER, finish).await;
    }

    fn poll_send(
        &mut self,
        output: &mut BytesMut,
        context: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        while !output.is_empty() {
            match ready!(Pin::new(&mut self.0).poll_write(context, output))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => output.advance(written),
            }
        }
        Pin::new(&mut self.0).poll_flush(context)
    }
}

/// Tries each of the broker's addresses in turn. The error is that of the last.
async fn connect(
    url: &BrokerUrl,
    ip_counter: Option<&Rc<IpCounter>>,
) -> io::Result<(TcpStream, Option<SocketMeter>)> {
    let asked = clock::now();
    let addresses = lookup_host((url.host.as_str(), url.port)).await.map(Vec::from_iter);
    if let Some(ip_counter) = ip_counter {
        let first = addresses.as_ref().ok().and_then(|addresses| addresses.first());
        ip_counter.looked_up(&url.host, first, clock::now() - asked);
    }
    let mut outcome = Err(io::Error::other("the name has no address"));
    for address in addresses? {
        outcome = connect_to(address, ip_counter).await;
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

async fn connect_to(
    address: SocketAddr,
    ip_counter: Option<&Rc<IpCounter>>,
) -> io::Result<(TcpStream, Option<SocketMeter>)> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    // The meter comes first, because a try that fails costs bytes too.
    let meter = ip_counter.map(|it| SocketMeter::new(&socket, address, it.clone())).transpose()?;
    Ok((socket.connect(address).await?, meter))
}

/// A socket that counts its bytes. It lies below TLS, so it counts the handshake too.
struct Counted {
    socket: TcpStream,
    bytes: Rc<Cell<u64>>,
    /// It is updated at each read, because all that is written gets an answer.
    meter: Option<SocketMeter>,
}

impl AsyncRead for Counted {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(context, buffer))?;
        self.bytes.update(|bytes| bytes + (buffer.filled().len() - before) as u64);
        if let Some(meter) = &mut self.meter {
            meter.update();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Counted {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[io::IoSlice::new(data)])
    }

    // rustls writes its records as a list. One call puts them into one segment.
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.socket).poll_write_vectored(context, data))?;
        self.bytes.update(|bytes| bytes + written as u64);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
