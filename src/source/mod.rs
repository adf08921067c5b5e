//! A text file as a person saved it, and errors that point into it.

mod error;
mod files;
mod include;
pub mod scalar;
mod wording;

use std::fmt::Display;
use std::io::Read;
use std::ops::{Range, RangeInclusive};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::secret::Secret;
pub use error::{ConfigError, choices};
pub use files::{Files, sha256, sha256_of_file};
use include::Included;

const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_EXCERPT_CHARS: usize = 160;
const MAX_QUOTED_BYTES: usize = 20;

/// The text of a configuration, a profile or a DBC file. It makes the errors about that file.
#[derive(Clone)]
pub struct Source {
    name: String,
    /// Where relative paths start.
    folder: PathBuf,
    text: Arc<str>,
    /// Some bytes were not text, and `text` has the replacement character for them.
    has_bad_bytes: bool,
    /// Errors show the key of a faulty line, and not its value.
    is_confidential: bool,
    /// The files whose texts follow this one's in `text`.
    included: Vec<Included>,
    files: Arc<Files>,
}

impl Source {
    pub fn new(
        name: impl Into<String>,
        folder: impl Into<PathBuf>,
        text: impl Into<String>,
    ) -> Self {
        let (name, folder, text) = (name.into(), folder.into(), text.into().into());
        let (included, files) = Default::default();
        Self { name, folder, text, has_bad_bytes: false, is_confidential: false, included, files }
    }

    /// Reads a TOML file, which is UTF-8 unless it starts with the byte order mark of UTF-16.
    pub fn read(path: &Path) -> Result<Self, ConfigError> {
        Self::read_among(path, &Arc::default())
    }

    /// The same, for a file that may have been replaced, as may those that it names.
    pub fn read_among(path: &Path, files: &Arc<Files>) -> Result<Self, ConfigError> {
        let bytes = read_located(path, files)?;
        let (text, _, has_bad_bytes) = encoding_rs::UTF_8.decode(&bytes);
        Ok(Self { has_bad_bytes, ..Self::at(path, &text, files) })
    }

    /// Reads a TOML file that this one names.
    pub fn read_beside(&self, name: &str) -> Result<Self, ConfigError> {
        Self::read_among(&self.folder.join(name), &self.files)
    }

    /// Reads a DBC file that this one names. It does not say what its encoding is.
    pub fn read_dbc_beside(&self, name: &str) -> Result<Self, ConfigError> {
        Self::read_any_encoding(&self.folder.join(name), &self.files)
    }

    /// Reads a file whose encoding must be told from its bytes, as that of a DBC file or a table.
    pub fn read_any_encoding(path: &Path, files: &Arc<Files>) -> Result<Self, ConfigError> {
        let bytes = read_located(path, files)?;
        let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
        detector.feed(&bytes, true);
        // Without a western domain as a hint, a lone "µV" is taken for a Chinese character.
        let encoding = detector.guess(Some(b"de"), Utf8Detection::Allow);
        Ok(Self::at(path, &encoding.decode(&bytes).0, files))
    }

    fn at(path: &Path, text: &str, files: &Arc<Files>) -> Self {
        files.note(text);
        let folder = path.parent().unwrap_or(Path::new(""));
        Self { files: files.clone(), ..Self::new(path.display().to_string(), folder, text) }
    }

    pub fn files(&self) -> &Files {
        &self.files
    }

    /// The same file, for reading the parts of it that may hold a [`Secret`].
    pub fn confidential(&self) -> Self {
        Self { is_confidential: true, ..self.clone() }
    }

    /// The lines from `header` to the next table, for a file that is not TOML as a whole.
    pub fn only_table(&self, header: &str) -> Self {
        let mut lines = self.text.lines().map(str::trim).skip_while(|it| !it.starts_with(header));
        let first = lines.next().into_iter();
        let table: Vec<&str> = first.chain(lines.take_while(|it| !it.starts_with('['))).collect();
        Self { text: table.join("\n").into(), has_bad_bytes: false, ..self.clone() }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The path that a key names, from this file's folder.
    pub fn path(&self, path: &Spanned<impl AsRef<Path>>) -> Result<PathBuf, ConfigError> {
        refuse_tilde(path.get_ref().as_ref()).map_err(|why| self.error(path, why))?;
        Ok(self.files.locate(self.folder.join(path.get_ref())))
    }

    /// The contents of the file that a key names.
    pub fn read_named(&self, path: &Spanned<PathBuf>) -> Result<Vec<u8>, ConfigError> {
        let full = self.path(path)?;
        read_bounded(&full).map_err(|why| self.error(path, format!("{} {why}", full.display())))
    }

    /// The same for a password or a private key. No error repeats the path, because people write
    /// the secret itself in its place.
    pub fn read_secret(&self, path: &Spanned<PathBuf>) -> Result<Secret<Vec<u8>>, ConfigError> {
        let read = read_bounded(&self.path(path)?).map(Secret::new);
        read.map_err(|why| self.error(path, format!("this must name a file, and that file {why}")))
    }

    pub fn parse_toml<T: DeserializeOwned>(&self) -> Result<T, ConfigError> {
        if self.has_bad_bytes {
            let at = self.text.find(char::REPLACEMENT_CHARACTER).unwrap_or_default();
            return Err(self.syntax_error(at, "this is not UTF-8; save the file as UTF-8"));
        }
        let texts = self.padded_texts();
        let mut table = Spanned::new(0..0, DeTable::new());
        for text in &texts {
            let later = DeTable::parse(text).map_err(|error| {
                self.syntax_error(error.span().unwrap_or_default().start, error.message())
            })?;
            include::merge(table.get_mut(), later.into_inner());
        }
        T::deserialize(toml::Deserializer::from(table)).map_err(|error| {
            let value = error.span().and_then(|span| self.text.get(span));
            let message = wording::reword(error.message(), value.unwrap_or_default());
            match error.span() {
                Some(span) => self.error_at(span, message),
                None => self.file_error(message),
            }
        })
    }

    /// Gives the column and quotes nothing, since a line that is not TOML may be anything.
    fn syntax_error(&self, at: usize, message: &str) -> ConfigError {
        let (file, number, line) = self.line_at(at);
        let before = self.text.get(..at).unwrap_or_default();
        let column = before.chars().rev().take_while(|&letter| letter != '\n').count() + 1;
        let hint = line.chars().find_map(unseen_cause).unwrap_or_default();
        let error = ConfigError::in_file(file, format!("at column {column}, {message}{hint}"));
        ConfigError { line: Some(number), ..error }
    }

    /// The file, the number and the text of the line that holds the byte `at`.
    fn line_at(&self, at: usize) -> (&str, usize, &str) {
        let included = self.included.iter().rfind(|file| file.start <= at);
        let (file, start) = included.map_or((&self.name, 0), |it| (&it.name, it.start));
        let before = &self.text.as_bytes()[start..at.min(self.text.len())];
        let index = before.split(|&byte| byte == b'\n').count() - 1;
        (file, index + 1, self.text[start..].lines().nth(index).unwrap_or_default())
    }

    pub fn file_error(&self, message: impl Display) -> ConfigError {
        ConfigError::in_file(&self.name, message)
    }

    pub fn error<T>(&self, value: &Spanned<T>, message: impl Display) -> ConfigError {
        self.error_at(value.span(), message)
    }

    pub fn error_at(&self, span: Range<usize>, message: impl Display) -> ConfigError {
        let (file, number, line) = self.line_at(span.start);
        let (excerpt, message) = if self.is_confidential {
            let value = self.text.get(span).unwrap_or_default();
            (key_of(line), without_value(message.to_string(), value))
        } else {
            (Some(printable(&error::without_user_info(line))), message.to_string())
        };
        ConfigError { line: Some(number), excerpt, ..ConfigError::in_file(file, message) }
    }

    /// The value of an optional number, checked against `range`.
    pub fn number<T: TryFrom<i64>>(
        &self,
        key: &str,
        value: Option<&Spanned<i64>>,
        range: RangeInclusive<i64>,
    ) -> Result<Option<T>, ConfigError> {
        let Some(value) = value else { return Ok(None) };
        let (number, least, most) = (*value.get_ref(), range.start(), range.end());
        match T::try_from(number) {
            Ok(checked) if range.contains(&number) => Ok(Some(checked)),
            _ => {
                Err(self.error(value, format!("{key} is {number}, but must be {least} to {most}")))
            }
        }
    }

    /// Refuses the second of two equal names.
    pub fn check_unique<'a, T: AsRef<str> + 'a>(
        &self,
        what: &str,
        names: impl IntoIterator<Item = &'a Spanned<T>>,
    ) -> Result<(), ConfigError> {
        let mut seen = std::collections::HashSet::new();
        for name in names {
            let text = name.get_ref().as_ref();
            if !seen.insert(text) {
                return Err(
                    self.error(name, format!("a second {what} is named {text:?}; rename one"))
                );
            }
        }
        Ok(())
    }
}

fn read_located(path: &Path, files: &Files) -> Result<Vec<u8>, ConfigError> {
    read_bounded(&files.locate(path.into()))
        .map_err(|why| ConfigError::in_file(path.display(), why))
}

#[expect(clippy::disallowed_methods, reason = "the driver for configuration files")]
pub fn read_bounded(path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot be read: {error}"))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("is larger than the limit of {} MiB", MAX_FILE_BYTES >> 20));
    }
    Ok(bytes)
}

/// Only a shell knows what `~` stands for. The service and the person who runs `ampgate status`
/// have different home folders, so no meaning of ours would be right for both.
pub fn refuse_tilde(path: &Path) -> Result<(), &'static str> {
    if path.as_os_str().as_encoded_bytes().starts_with(b"~") {
        return Err("~ is not expanded here; write the whole path, such as /home/me/ampgate");
    }
    Ok(())
}

/// Names a character that is hard to see and that TOML does not take.
fn unseen_cause(letter: char) -> Option<&'static str> {
    match letter {
        '“' | '”' | '„' | '‘' | '’' | '«' | '»' => {
            Some("; this line has curly quotes, and TOML needs straight ones")
        }
        '\0' => Some("; this line has NUL bytes, so save the file as UTF-8"),
        '\u{200B}' | '\u{FEFF}' => Some("; this line has an invisible character, so type it again"),
        _ if letter.is_whitespace() && !letter.is_ascii() => {
            Some("; this line has a no-break space")
        }
        _ => None,
    }
}

/// Takes the TOML string `value` out of a message that quotes it, unless it is a short name or
/// phrase. A URL or a token under the wrong key must not be repeated.
fn without_value(message: String, value: &str) -> String {
    let Ok(value) = DeValue::parse(value) else { return message };
    let Some(text) = value.get_ref().as_str() else { return message };
    let is_plain = |letter: char| letter.is_alphanumeric() || " -_.,/*".contains(letter);
    if text.len() <= MAX_QUOTED_BYTES && text.chars().all(is_plain) {
        return message;
    }
    message.replace(&format!("{text:?}"), "\"…\"").replace(&format!("`{text}`"), "`…`")
}

/// `key = …`, if the line is a key with its value.
fn key_of(line: &str) -> Option<String> {
    let (key, _) = line.split_once('=')?;
    let is_in_key = |letter: char| letter.is_ascii_alphanumeric() || "_-.".contains(letter);
    key.trim().chars().all(is_in_key).then(|| format!("{} = …", printable(key)))
}

/// A line that is short and cannot command a terminal.
fn printable(line: &str) -> String {
    let shown = line.trim().chars().take(MAX_EXCERPT_CHARS);
    shown.map(|letter| if letter.is_control() { ' ' } else { letter }).collect()
}
