//! `ampgate init`

mod budget;
mod draft;
mod files;
mod plan;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use self::budget::Budget;
use self::draft::Draft;
use super::line::parse_port;
use super::{ConfigFile, Failure};
use crate::config::BrokerUrl;
use crate::source::refuse_tilde;

#[derive(clap::Args)]
#[command(after_help = "For example:
  ampgate init --id home-42 --device deye-3ph-lv@/dev/ttyUSB0 --device pylontech-can@can://can0 \\
    --home-assistant --status-page")]
pub struct Args {
    /// The gateway's name, which no other gateway at its broker may have
    #[arg(long)]
    id: String,
    /// The broker that gets all readings, such as `mqtts://broker.example.com`
    #[arg(long, value_name = "URL")]
    uplink: Option<BrokerUrl>,
    /// The uplink is paid by the byte: send all but alarms once a minute, and spare the flash
    #[arg(long, requires = "uplink")]
    metered: bool,
    /// The uplink's bytes a month, such as 10MB: send every reading if that fits, and else summaries
    #[arg(long, requires = "uplink", value_name = "SIZE", value_parser = Budget::parse)]
    budget: Option<Budget>,
    /// A device, such as `eastron-sdm630:2@/dev/ttyUSB0`; give it once for each
    #[arg(long, value_name = "PROFILE[:ADDRESS]@PORT", value_parser = Wanted::parse)]
    device: Vec<Wanted>,
    /// Show the devices to Home Assistant, at its broker or else at the gateway's own
    #[arg(long, value_name = "URL")]
    #[expect(clippy::option_option, reason = "clap's form for a flag whose value is optional")]
    home_assistant: Option<Option<BrokerUrl>>,
    /// Serve the status page to the local network over HTTPS, with a new password
    #[arg(long)]
    status_page: bool,
    /// Where the spool is kept [default: /var/lib/ampgate]
    #[arg(long, value_name = "FOLDER")]
    data_dir: Option<PathBuf>,
    /// Replace the file if there is one
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    file: ConfigFile,
}

impl Args {
    /// Where the new file goes.
    fn folder(&self) -> &Path {
        self.file.config.parent().unwrap_or(Path::new(""))
    }
}

#[derive(Clone)]
struct Wanted {
    profile: String,
    address: Option<u8>,
    port: String,
}

impl Wanted {
    fn parse(text: &str) -> Result<Self, String> {
        let (device, port) =
            text.split_once('@').ok_or("expected one like deye-3ph-lv@/dev/ttyUSB0")?;
        let (profile, address) =
            device.rsplit_once(':').map_or((device, None), |(it, at)| (it, Some(at)));
        let address = address.map(str::parse).transpose().map_err(|_| "an address is 0 to 255")?;
        parse_port(port)?;
        refuse_tilde(Path::new(profile))?;
        let is_built_in = Path::new(profile).extension().is_none();
        let (scheme, place) = ["slcan://", "exec://"]
            .into_iter()
            .find_map(|it| Some((it, port.strip_prefix(it)?)))
            .unwrap_or(("", port));
        refuse_tilde(Path::new(place))?;
        Ok(Self {
            profile: if is_built_in { profile.to_owned() } else { absolute(profile) },
            address,
            port: if place.contains("://") {
                port.to_owned()
            } else {
                scheme.to_owned() + &absolute(place)
            },
        })
    }
}

/// In the file, a relative path would start at the file's folder.
fn absolute(path: impl AsRef<Path>) -> String {
    std::path::absolute(&path).as_deref().unwrap_or(path.as_ref()).display().to_string()
}

pub fn run(args: &Args) -> Result<(), Failure> {
    let path = &args.file.config;
    for path in std::iter::once(path).chain(&args.data_dir) {
        refuse_tilde(path).map_err(|why| Failure::Usage(why.into()))?;
    }
    let mut draft = match &args.budget {
        Some(budget) => {
            let (plan, note) = budget::choose(args, budget)?;
            let mut draft = Draft::of_traffic(args, Some(plan))?;
            draft.notes.push(note);
            draft
        }
        None => Draft::of_traffic(args, args.metered.then_some(plan::METERED))?,
    };
    draft.home_assistant(args)?;
    // The status page comes after this check, because its certificate is not on the disk yet.
    let config = draft.parse(args)?;
    config.warnings.iter().for_each(|warning| log::warn!("{warning}"));
    if path.exists() && !args.force {
        return Err(Failure::Usage(format!("{} exists; --force replaces it", path.display())));
    }

    draft.recorder(&config);
    draft.status_page(args.status_page)?;
    if args.status_page {
        let fingerprint = files::write_certificate(args.folder(), &args.id)?;
        draft.notes.push(format!(
            "A browser warns once of the page's own certificate. Its SHA-256 fingerprint is {fingerprint}"
        ));
    }
    files::write_private(path, &draft.text)?;
    let path = path.display();
    draft.notes.push(format!("Wrote {path}. Read it, and then try `ampgate run --config {path}`."));
    Ok(writeln!(io::stdout(), "{}", draft.notes.join("\n"))?)
}
