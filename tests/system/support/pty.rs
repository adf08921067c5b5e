use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, OptionalActions};

use super::PATIENCE;

/// The device's end of a serial line.
pub struct Pty {
    near: File,
    /// Held open, so that the line outlives a gateway.
    far: File,
    path: PathBuf,
}

impl Pty {
    /// Makes `link` lead to a new line.
    pub fn at(link: &Path) -> Self {
        let near =
            pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::unlockpt(&near).unwrap();
        let path = PathBuf::from(pty::ptsname(&near, Vec::new()).unwrap().into_string().unwrap());
        let far =
            rustix::fs::open(&path, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())
                .unwrap();
        let mut settings = termios::tcgetattr(&far).unwrap();
        settings.make_raw();
        termios::tcsetattr(&far, OptionalActions::Now, &settings).unwrap();
        let pty = Self { near: near.into(), far: far.into(), path };
        pty.plug_in(link);
        pty
    }

    /// Also undoes the exclusive mode that a killed gateway leaves while we hold the line open.
    pub fn plug_in(&self, link: &Path) {
        termios::ioctl_tiocnxcl(&self.far).unwrap();
        let _ = std::fs::remove_file(link);
        std::os::unix::fs::symlink(&self.path, link).unwrap();
    }

    pub fn write(&self, bytes: &[u8]) {
        (&self.near).write_all(bytes).unwrap();
    }

    pub fn read_byte(&self) -> u8 {
        super::assert_in_time();
        let timeout = Timespec::try_from(PATIENCE).unwrap();
        let ready = poll(&mut [PollFd::new(&self.near, PollFlags::IN)], Some(&timeout)).unwrap();
        assert_eq!(ready, 1, "the gateway sent nothing");
        let mut byte = [0];
        (&self.near).read_exact(&mut byte).unwrap();
        byte[0]
    }

    /// What the gateway sends, up to the next CR.
    pub fn read_line(&self) -> String {
        std::iter::repeat_with(|| self.read_byte())
            .take_while(|&byte| byte != b'\r')
            .map(char::from)
            .collect()
    }
}
