//! The broker's sockets.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;

use bytes::BytesMut;
use rmqtt_codec::v3::{Codec, Packet};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio_util::codec::{Decoder, Encoder};

use super::{Broker, ClientKey};

const MAX_CLIENTS: usize = 32;
const MAX_PACKET_BYTES: u32 = 256 << 10;
/// A client that lets more packets pile up is dropped.
const MAX_QUEUED_PACKETS: usize = 2048;

#[derive(Default)]
struct Server {
    broker: Broker,
    queues: BTreeMap<ClientKey, mpsc::Sender<Packet>>,
}

fn enqueue(
    queues: &mut BTreeMap<ClientKey, mpsc::Sender<Packet>>,
) -> impl FnMut(ClientKey, Packet) {
    |key, packet| {
        if queues.get(&key).is_some_and(|queue| queue.try_send(packet).is_err()) {
            log::warn!("broker: dropping a client that does not read");
            queues.remove(&key);
        }
    }
}

/// Serves a free loopback port on tasks of the current `LocalSet`.
#[expect(clippy::disallowed_methods, reason = "the broker's driver")]
pub async fn spawn() -> io::Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = listener.local_addr()?;
    let server = Rc::new(RefCell::new(Server::default()));
    tokio::task::spawn_local(async move {
        for key in 0.. {
            match listener.accept().await {
                Ok((socket, _)) if server.borrow().queues.len() < MAX_CLIENTS => {
                    let (sender, queue) = mpsc::channel(MAX_QUEUED_PACKETS);
                    server.borrow_mut().queues.insert(key, sender);
                    tokio::task::spawn_local(serve(socket, key, queue, server.clone()));
                }
                Ok(_) => log::warn!("broker: more than {MAX_CLIENTS} clients"),
                Err(error) => return log::error!("broker: {error}"),
            }
        }
    });
    Ok(address)
}

async fn serve(
    socket: TcpStream,
    key: ClientKey,
    queue: mpsc::Receiver<Packet>,
    server: Rc<RefCell<Server>>,
) {
    if let Err(error) = converse(socket, key, queue, &server).await {
        log::debug!("broker: {error}");
    }
    let Server { broker, queues } = &mut *server.borrow_mut();
    queues.remove(&key);
    broker.handle_closed(key, &mut enqueue(queues));
}

async fn converse(
    mut socket: TcpStream,
    key: ClientKey,
    mut queue: mpsc::Receiver<Packet>,
    server: &RefCell<Server>,
) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let mut codec = Codec::new(MAX_PACKET_BYTES);
    let (mut incoming, mut outgoing) = (BytesMut::new(), BytesMut::new());
    loop {
        tokio::select! {
            packet = queue.recv() => {
                let Some(packet) = packet else { return Ok(()) };
                codec.encode(packet, &mut outgoing).map_err(io::Error::other)?;
                socket.write_all_buf(&mut outgoing).await?;
            }
            read = socket.read_buf(&mut incoming) => {
                if read? == 0 {
                    return Ok(());
                }
                let Server { broker, queues } = &mut *server.borrow_mut();
                while let Some((packet, _)) = codec.decode(&mut incoming).map_err(io::Error::other)? {
                    if !broker.handle_packet(key, packet, &mut enqueue(queues)) {
                        return Ok(());
                    }
                }
            }
        }
    }
}
