//! Prints what gateways answer. A job that fetches prints its output, and any other its result.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use miniz_oxide::inflate::decompress_to_vec_zlib_with_limit;
use serde::Serialize;
use serde_json::json;

use super::order::Order;
use crate::cli::output::{Format, print_json};
use crate::cli::{Failure, in_file, status};
use crate::manage::job::Task;
use crate::observe::printable;
use crate::storage::private;
use crate::wire::{JobResult, JobState};

const MAX_PLAIN_BYTES: usize = 512 << 20;

/// Where and how the answers go.
pub struct Report {
    json: bool,
    folder: Option<PathBuf>,
    /// Lines of a log then start with their gateway.
    has_several: bool,
}

#[derive(Serialize)]
struct Line<'a> {
    gateway: &'a str,
    #[serde(flatten)]
    result: &'a JobResult,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<String>,
}

impl Report {
    pub fn new(
        order: &Order,
        gateways: usize,
        format: Format,
        folder: Option<&Path>,
    ) -> Result<Self, Failure> {
        let has_several = gateways > 1;
        let is_raw = matches!(order.task, Task::Capture { .. });
        if is_raw && folder.is_none() && (has_several || format.json || io::stdout().is_terminal())
        {
            return Err(Failure::Usage(
                "a capture is raw bytes; give --output DIR, or for one gateway `> FILE`".into(),
            ));
        }
        if let Some(folder) = folder {
            private::create_folder(folder).map_err(|error| in_file(folder, error))?;
        }
        Ok(Self { json: format.json, folder: folder.map(Path::to_owned), has_several })
    }

    /// Prints a job's end. True if it has succeeded, and all of its output is here.
    pub fn print(&self, gateway: &str, result: &JobResult, compressed: &[u8]) -> io::Result<bool> {
        let output = match (&result.request, result.output_bytes) {
            (Some(request), _) if !self.json => request.as_bytes().to_vec(),
            (_, Some(_)) => {
                let Ok(plain) = decompress_to_vec_zlib_with_limit(compressed, MAX_PLAIN_BYTES)
                else {
                    let detail = "a part of its output has not arrived; send the job again";
                    let lost = JobResult::new(result.id, &result.kind, JobState::Failed, detail);
                    return self.print(gateway, &lost, &[]);
                };
                plain
            }
            _ => return self.print_result(gateway, result, None),
        };
        if let Some(folder) = &self.folder {
            // The name has nothing in it that a gateway or a broker could choose.
            let ending = match &*result.kind {
                "status" => "json",
                "logs" => "log",
                "history" => "jsonl",
                "certificate_request" => "csr",
                _ => "capture",
            };
            let path = folder.join(format!("{gateway}-{}.{ending}", result.id));
            std::fs::write(&path, output).map_err(|error| in_file(&path, error))?;
            return self.print_result(gateway, result, Some(path.display().to_string()));
        }
        log::info!("{gateway}: {}", printable(&result.to_string()));
        self.print_output(gateway, &result.kind, &output)?;
        Ok(true)
    }

    fn print_result(
        &self,
        gateway: &str,
        result: &JobResult,
        file: Option<String>,
    ) -> io::Result<bool> {
        let has_succeeded = result.state == JobState::Succeeded;
        if self.json {
            print_json(&Line { gateway, result, file })?;
        } else if has_succeeded {
            let file = file.map(|file| format!(", saved as {file}")).unwrap_or_default();
            writeln!(io::stdout(), "{gateway}: {}{file}", printable(&result.to_string()))?;
        }
        if !has_succeeded {
            let text = result.to_string();
            text.lines().for_each(|line| log::error!("{gateway}: {}", printable(line)));
        }
        Ok(has_succeeded)
    }

    fn print_output(&self, gateway: &str, kind: &str, output: &[u8]) -> io::Result<()> {
        let mut stdout = io::stdout();
        if kind == "capture" && !stdout.is_terminal() {
            return stdout.write_all(output).and_then(|()| stdout.flush());
        }
        // The status of another version may lack what this one prints, and then stays JSON.
        if kind == "status"
            && !self.json
            && let Ok(snapshot) = serde_json::from_slice(output)
        {
            return status::print(&snapshot, false);
        }
        let mut stdout = io::BufWriter::new(stdout);
        for line in String::from_utf8_lossy(output).lines() {
            match kind {
                "logs" if self.json => {
                    writeln!(stdout, "{}", json!({"gateway": gateway, "line": line}))
                }
                "logs" if self.has_several => writeln!(stdout, "{gateway}: {}", printable(line)),
                // JSON has its own escapes, which must stay as they are.
                "status" | "history" if !io::stdout().is_terminal() => writeln!(stdout, "{line}"),
                _ => writeln!(stdout, "{}", printable(line)),
            }?;
        }
        stdout.flush()
    }
}
