//! `--budget`: the choice of a plan that fits.

use super::Args;
use super::draft::Draft;
use super::plan::{PLANS, Plan};
use crate::cli::Failure;
use crate::cli::check::{estimate, whole_megabytes};
use crate::observe::plan_size;
use crate::source::scalar::Size;

/// A month's bytes, as the user wrote them.
#[derive(Clone)]
pub struct Budget(pub String);

impl Budget {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        Size::parse(text).ok_or("expected a size with its unit, such as 10MB")?;
        Ok(Self(text.to_owned()))
    }
}

/// The first plan that fits the budget by the estimate of `ampgate check`, and a line that tells
/// the user of it.
pub fn choose(args: &Args, Budget(budget): &Budget) -> Result<(Plan, String), Failure> {
    // Without devices anything fits. Summaries are the likelier to go on fitting when some are added.
    let has_devices = !args.device.is_empty();
    let mut least_bytes = u64::MAX;
    for plan in PLANS.into_iter().filter(|plan| has_devices || plan.summarizes) {
        let config = Draft::of_traffic(args, Some(plan))?.parse(args)?;
        let Some(cost) = estimate(&config) else { continue };
        if cost.fits_budget == Some(true) {
            let what = if plan.summarizes { "a summary" } else { "all readings" };
            let outlook = if has_devices {
                format!(
                    "That is about {} of the {budget} a month.",
                    plan_size(cost.bytes_per_month)
                )
            } else {
                format!("Add the devices, and `ampgate check` says whether they fit {budget}.")
            };
            return Ok((plan, format!("Upstream gets {what} every {}. {outlook}", plan.interval)));
        }
        least_bytes = least_bytes.min(cost.least_budget_bytes);
    }
    Err(Failure::Usage(format!(
        "these devices do not fit a budget of {budget} a month, even with one summary an hour; they need {}",
        whole_megabytes(least_bytes)
    )))
}
