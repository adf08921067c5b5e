//! UDP as a stream of bytes, so that [`super::drive`] can run a protocol on it.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UdpSocket;

/// Each write is one datagram, and each read takes one.
pub struct Datagrams {
    socket: UdpSocket,
    /// A client's server, or a server's last client.
    peer: SocketAddr,
    is_client: bool,
}

impl Datagrams {
    /// A client sends each request from a new port. A reply does not name its request, and a late or
    /// repeated one could pass for the next. This way it goes to a port that is closed.
    pub fn to(server: SocketAddr) -> io::Result<Self> {
        Ok(Self { socket: UdpSocket::from_std(connect(server)?)?, peer: server, is_client: true })
    }

    /// A server answers whoever has asked last.
    pub async fn listen(host: &str) -> io::Result<Self> {
        let socket = UdpSocket::bind(host).await?;
        Ok(Self { peer: socket.local_addr()?, socket, is_client: false })
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }
}

/// A socket that takes datagrams from `server` alone.
fn connect(server: SocketAddr) -> io::Result<std::net::UdpSocket> {
    let socket = match server {
        SocketAddr::V4(_) => std::net::UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?,
        SocketAddr::V6(_) => std::net::UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))?,
    };
    socket.connect(server)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

impl AsyncRead for Datagrams {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // An empty datagram must not pass for the end of the stream.
        while buffer.filled().is_empty() {
            self.peer = ready!(self.socket.poll_recv_from(cx, buffer))?;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Datagrams {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if !self.is_client {
            return self.socket.poll_send_to(cx, bytes, self.peer);
        }
        // The host may have said that nothing listens there.
        if let Some(error) = self.socket.take_error()? {
            return Poll::Ready(Err(error));
        }
        let socket = connect(self.peer)?;
        let sent = socket.send(bytes);
        self.socket = UdpSocket::from_std(socket)?;
        Poll::Ready(sent)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
