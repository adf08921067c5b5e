//! The Unix socket in the data folder, through which `ampgate status` and its kin talk to the
//! running gateway. A connection carries one line of JSON each way. Both ends are this program, so
//! the protocol is private; what the commands print is not.

mod dead;
mod socket;

pub use dead::{DeadLetter, Handled, Selection};
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub use socket::{ask, serve};

use super::gateway::Gateway;
use crate::clock;
use crate::control::Source;
use crate::model::LetterId;
use crate::wire::command::Encoding;

/// What a subcommand can ask of the running gateway.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status,
    Audit,
    /// The slots that have not ended, each with its device.
    Slots,
    /// A command, as JSON.
    Set(String),
    /// Drops the leases of a point whose device is gone, and says how many there were.
    Forget {
        device: String,
        point: String,
    },
    /// All of them, or those that a topic reaches.
    Subscriptions {
        topic: Option<String>,
    },
    DeadList,
    DeadShow(LetterId),
    DeadReplay(Selection),
    DeadPurge(Selection),
}

/// What to print, or why it could not be done.
pub type Reply = Result<Value, String>;

async fn answer(request: Request, gateway: &Gateway) -> Reply {
    let Gateway { pipeline, folders, .. } = gateway;
    let dead = dead::DeadLetterAdmin { pipeline, folders };
    match request {
        Request::Status => to_reply(&gateway.status()),
        Request::Subscriptions { topic } => {
            let no_site = "the gateway has neither [local] nor [site], so it has no subscriptions";
            to_reply(&gateway.site.get().ok_or(no_site)?.subscriptions(topic.as_deref()).await?)
        }
        Request::Audit => to_reply(&pipeline.borrow().control().audit()),
        Request::Slots => to_reply(&pipeline.borrow().control().slots()),
        Request::Set(json) => {
            let command = Encoding::Json.command(json.as_bytes()).map_err(|error| error.why)?;
            let result = gateway.commands.run(command, Source::Socket, None).await;
            let json = Encoding::Json.result(&result.ok_or("the gateway is stopping")?);
            Ok(String::from_utf8_lossy(&json).into())
        }
        Request::Forget { device, point } => {
            to_reply(&pipeline.update(|it| it.control_mut().forget(&device, &point, clock::now())))
        }
        Request::DeadList => to_reply(&dead.list().await?),
        Request::DeadShow(id) => to_reply(&dead.show(id).await?),
        Request::DeadReplay(selection) => to_reply(&dead.replay(selection).await?),
        Request::DeadPurge(selection) => to_reply(&dead.purge(selection).await?),
    }
}

fn to_reply(object: &impl Serialize) -> Reply {
    serde_json::to_value(object).map_err(|error| error.to_string())
}
