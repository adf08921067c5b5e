//! Tells the echo of a request from a reply that has the very same bytes, as one of all zeros may.

/// What is known of whether the port repeats what is sent.
#[derive(Default)]
pub struct Echo {
    /// It is `None` until a poll has shown it. An echo that has once been heard is always expected.
    port_echoes: Option<bool>,
    /// The request that is out has come back.
    is_heard: bool,
    /// Bytes have come since that may have been its echo, damaged.
    is_in_doubt: bool,
}

impl Echo {
    pub fn handle_sent(&mut self) {
        (self.is_heard, self.is_in_doubt) = (false, false);
    }

    pub fn handle_copy(&mut self) {
        self.is_heard = true;
    }

    pub fn handle_damage(&mut self) {
        self.is_in_doubt = true;
    }

    /// The poll is over. A copy with no reply after it may have been either, and shows nothing.
    pub fn handle_end(&mut self, is_answered: bool) {
        if self.is_heard && is_answered {
            self.port_echoes = Some(true);
        } else if !self.is_heard && !self.is_in_doubt {
            self.port_echoes.get_or_insert(false);
        }
    }

    /// Whether the bytes of the request that is out can now only be its reply.
    pub fn is_over(&self) -> bool {
        self.is_heard || self.port_echoes == Some(false)
    }
}
