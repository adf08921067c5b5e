//! A SocketCAN interface. Its state comes from sysfs, which needs no privilege and no netlink.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use socketcan::tokio::CanFdSocket;
use socketcan::{CanAnyFrame, EmbeddedFrame, ExtendedId, Frame, Id, SocketOptions, StandardId};

use crate::clock;
use crate::field::Sink;
use crate::field::protocol::can::{CanFrame, Node};
use crate::model::earliest;

const INTERFACES: &str = "/sys/class/net";
/// An interface that goes down or bus-off does not wake a reader, so a silent one is looked at.
const STATE_CHECK: Duration = Duration::from_secs(2);

/// An open SocketCAN interface.
pub struct Interface {
    folder: PathBuf,
    socket: CanFdSocket,
}

impl Interface {
    pub fn open(name: &str) -> io::Result<Self> {
        let folder = Path::new(INTERFACES).join(name);
        check_state(&folder)?;
        let socket = CanFdSocket::open(name)?;
        // The smallest buffer, so that keep-alives do not pile up while nothing acknowledges them.
        socket.set_socket_option_int(libc::SOL_SOCKET, libc::SO_SNDBUF, 0)?;
        Ok(Self { folder, socket })
    }

    pub async fn serve(&self, node: &mut Node, sink: &mut dyn Sink) -> io::Result<Infallible> {
        let requests = node.requests();
        loop {
            if let Some(frame) = node.poll_frame(clock::now(), sink).as_ref().and_then(to_kernel) {
                // One that cannot go now is dropped; the next will be fresh.
                let _ = self.socket.try_write_frame(&frame);
            }
            let wake = earliest([node.deadline(), Some(clock::now() + STATE_CHECK)]);
            tokio::select! {
                biased;
                frame = self.socket.read_frame() => {
                    if let Some(frame) = from_kernel(&frame?) {
                        node.handle_frame(&frame, clock::now(), sink);
                    }
                }
                () = requests.added() => {}
                () = clock::sleep_until(wake) => check_state(&self.folder)?,
            }
            // A saturated bus is always readable, and must still let the other tasks run.
            tokio::task::coop::consume_budget().await;
        }
    }
}

fn from_kernel(frame: &CanAnyFrame) -> Option<CanFrame> {
    let (id, is_extended, data) = match frame {
        CanAnyFrame::Normal(it) => (it.raw_id(), EmbeddedFrame::is_extended(it), it.data()),
        CanAnyFrame::Fd(it) => (it.raw_id(), EmbeddedFrame::is_extended(it), it.data()),
        CanAnyFrame::Remote(_) | CanAnyFrame::Error(_) => return None,
    };
    Some(CanFrame { is_extended, ..CanFrame::new(id, data)? })
}

fn to_kernel(frame: &CanFrame) -> Option<socketcan::CanFrame> {
    let id = if frame.is_extended {
        Id::from(ExtendedId::new(frame.id)?)
    } else {
        StandardId::new(frame.id as u16)?.into()
    };
    if frame.is_remote {
        return socketcan::CanFrame::new_remote(id, frame.data.len());
    }
    socketcan::CanFrame::new(id, &frame.data)
}

/// The kernel takes a CAN interface's carrier away exactly while it is bus-off.
fn check_state(folder: &Path) -> io::Result<()> {
    let read = |file| std::fs::read_to_string(folder.join(file)).unwrap_or_default();
    let flags = i32::from_str_radix(read("flags").trim().trim_start_matches("0x"), 16);
    let (kind, why) = match flags {
        // Without sysfs, opening the socket will tell.
        _ if !folder.parent().is_some_and(Path::is_dir) => return Ok(()),
        Err(_) => (ErrorKind::NotFound, "there is no such interface"),
        Ok(_) if read("type").trim().parse() != Ok(libc::ARPHRD_CAN) => {
            (ErrorKind::Unsupported, "it is not a CAN interface")
        }
        Ok(flags) if flags & libc::IFF_UP == 0 => (ErrorKind::NetworkDown, "the interface is down"),
        Ok(_) if read("carrier").trim() == "0" => {
            (ErrorKind::NetworkUnreachable, "the interface is bus-off")
        }
        Ok(_) => return Ok(()),
    };
    Err(io::Error::new(kind, why))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Bus, Port};
    use crate::field::doctor::Finding;

    #[test]
    fn each_state_of_an_interface_is_named_with_its_cure() {
        let bus = Bus::new("can", Port::SocketCan("can0".into()), None);
        for (kind, flags, carrier, expected) in [
            ("280", "0x40081", "1", None),
            (
                "280",
                "0x40080",
                "",
                Some(("interface-down", "ip link set can0 up type can bitrate 500000")),
            ),
            ("280", "0x40081", "0", Some(("bus-off", "ip link set can0 down"))),
            ("1", "0x1003", "1", Some(("cannot-open", "not a CAN interface"))),
            ("", "", "", Some(("no-port", "ip link"))),
        ] {
            let folder = tempfile::tempdir().unwrap();
            for (file, text) in [("type", kind), ("flags", flags), ("carrier", carrier)] {
                std::fs::write(folder.path().join(file), format!("{text}\n")).unwrap();
            }
            let finding =
                check_state(folder.path()).err().map(|it| Finding::of_port(&it, &bus, &[]));
            assert_eq!(finding.as_ref().map(|it| it.name), expected.map(|it| it.0));
            if let Some((finding, (_, words))) = finding.zip(expected) {
                assert!(
                    format!("{} {}", finding.what, finding.next).contains(words),
                    "{finding:?}"
                );
            }
        }
    }
}
