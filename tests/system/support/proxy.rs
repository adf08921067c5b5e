use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};

use super::PATIENCE;

/// Decides what becomes of one MQTT packet: it returns the bytes to pass on. The flag is true for
/// a packet from the gateway.
pub type Filter = Box<dyn FnMut(bool, Vec<u8>) -> Vec<u8> + Send>;

type Denial = Box<dyn FnMut(&[u8]) -> Option<Vec<u8>> + Send>;

#[derive(Default)]
struct State {
    /// `None` while the link is cut.
    target: Option<u16>,
    sockets: Vec<TcpStream>,
    filter: Option<Filter>,
    denial: Option<Denial>,
}

/// A link to a broker, without TLS, that can be cut and tampered with.
pub struct Proxy {
    port: u16,
    state: Arc<Mutex<State>>,
    connections: Receiver<()>,
}

impl Proxy {
    /// It starts out cut.
    pub fn cut_off() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (port, state) = (listener.local_addr().unwrap().port(), Arc::<Mutex<State>>::default());
        let (shared, (connected, connections)) = (state.clone(), mpsc::channel());
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let mut state = shared.lock().unwrap();
                let Some(far) =
                    state.target.and_then(|port| TcpStream::connect(("127.0.0.1", port)).ok())
                else {
                    continue;
                };
                for (from, to, is_up) in [(&near, &far, true), (&far, &near, false)] {
                    let (from, to, shared) =
                        (from.try_clone().unwrap(), to.try_clone().unwrap(), shared.clone());
                    to.set_nodelay(true).unwrap();
                    std::thread::spawn(move || relay(&from, &to, is_up, &shared));
                }
                state.sockets.extend([near, far]);
                let _ = connected.send(());
            }
        });
        Self { port, state, connections }
    }

    pub fn to(port: u16) -> Self {
        let proxy = Self::cut_off();
        proxy.restore(port);
        proxy
    }

    pub fn url(&self) -> String {
        format!("mqtt://127.0.0.1:{}", self.port)
    }

    /// Closes every connection, and each new one.
    pub fn cut(&self) {
        self.state.lock().unwrap().target = None;
        self.drop_connections();
    }

    pub fn drop_connections(&self) {
        let sockets = &mut self.state.lock().unwrap().sockets;
        sockets.drain(..).for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }

    pub fn restore(&self, port: u16) {
        self.state.lock().unwrap().target = Some(port);
    }

    pub fn set_filter(&self, filter: impl FnMut(bool, Vec<u8>) -> Vec<u8> + Send + 'static) {
        self.state.lock().unwrap().filter = Some(Box::new(filter));
    }

    /// Closes a connection in place of passing on a packet from the gateway for which `deny`
    /// returns bytes. The gateway gets those first.
    pub fn hang_up_on(&self, deny: impl FnMut(&[u8]) -> Option<Vec<u8>> + Send + 'static) {
        self.state.lock().unwrap().denial = Some(Box::new(deny));
    }

    pub fn wait_for_connection(&self) {
        self.connections.recv_timeout(PATIENCE).unwrap();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.cut();
    }
}

fn relay(mut from: &TcpStream, mut to: &TcpStream, is_up: bool, state: &Mutex<State>) {
    while let Some(mut packet) = read_packet(from) {
        if is_up
            && let Some(denial) = &mut state.lock().unwrap().denial
            && let Some(answer) = denial(&packet)
        {
            let _ = from.write_all(&answer);
            let _ = from.shutdown(Shutdown::Both);
            break;
        }
        if let Some(filter) = &mut state.lock().unwrap().filter {
            packet = filter(is_up, packet);
        }
        if to.write_all(&packet).is_err() {
            return;
        }
    }
    let _ = to.shutdown(Shutdown::Both);
}

pub fn read_packet(mut from: &TcpStream) -> Option<Vec<u8>> {
    super::assert_in_time();
    let (mut packet, mut length) = (Vec::new(), 0);
    while packet.len() < 2 || packet[packet.len() - 1] >= 0x80 {
        let mut byte = [0];
        from.read_exact(&mut byte).ok()?;
        if !packet.is_empty() {
            length |= usize::from(byte[0] & 0x7F) << (7 * (packet.len() - 1));
        }
        packet.push(byte[0]);
    }
    let header = packet.len();
    packet.resize(header + length, 0);
    from.read_exact(&mut packet[header..]).ok().map(|()| packet)
}
