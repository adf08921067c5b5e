//! What is wrong with a file that a person wrote, and where.

use std::fmt;

/// A mistake in a configuration or a profile. It prints as `file:line: message`, with the line
/// below.
#[derive(Clone, Debug, PartialEq)]
pub struct ConfigError {
    pub file: String,
    /// The number of the faulty line, from 1.
    pub line: Option<usize>,
    /// As much of that line as may be shown.
    pub excerpt: Option<String>,
    pub message: String,
}

impl ConfigError {
    pub fn in_file(file: impl fmt::Display, message: impl fmt::Display) -> Self {
        let file = without_user_info(&file.to_string());
        Self { file, line: None, excerpt: None, message: without_user_info(&message.to_string()) }
    }
}

/// Hides what stands before the `@` of each URL in `text`, since any key may be given a URL by
/// mistake. A URL parser would not do: the password may be unescaped, and the scheme left out.
pub fn without_user_info(text: &str) -> String {
    let mut pieces = text.split('@');
    let mut shown = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        if let Some(start) = user_info_start(&shown) {
            shown.truncate(start);
            shown.push('…');
        }
        shown.push('@');
        shown.push_str(piece);
    }
    shown
}

/// Where the user information starts that `text` ends with, if it ends with any.
fn user_info_start(text: &str) -> Option<usize> {
    let word = text.rsplit([' ', '"', '`']).next().unwrap_or_default();
    let word_start = text.len() - word.len();
    if let Some(scheme_end) = word.find("://") {
        return Some(word_start + scheme_end + "://".len());
    }
    // A password may have spaces and quotes, but this is also how a sentence names the sign.
    if text.ends_with("the ") {
        return None;
    }
    let after_scheme = text.rfind("://").map(|at| at + "://".len());
    after_scheme.or((word.contains(':') || word.starts_with('…')).then_some(word_start))
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { file, message, .. } = self;
        match (self.line, &self.excerpt) {
            (Some(line), Some(text)) => write!(f, "{file}:{line}: {message}\n{line:>5} | {text}"),
            (Some(line), None) => write!(f, "{file}:{line}: {message}"),
            (None, _) => write!(f, "{file}: {message}"),
        }
    }
}

impl std::error::Error for ConfigError {}

/// Ends a sentence about the unknown name `given` with what would be right.
pub fn choices<'a>(given: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const MOST_LISTED: usize = 40;
    let known: Vec<&str> = known.into_iter().collect();
    let distance =
        |name: &str| strsim::damerau_levenshtein(&given.to_lowercase(), &name.to_lowercase());
    match known.iter().min_by_key(|name| distance(name)) {
        None => "there is none to choose from".to_owned(),
        Some(near) if known.len() > MOST_LISTED => format!("the nearest is {near:?}"),
        Some(near) if distance(near) <= 2 && known.len() > 1 => {
            format!("did you mean {near:?}? The choices are {}", known.join(", "))
        }
        Some(_) => format!("the choices are {}", known.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use crate::source::Source;

    #[test]
    fn no_error_quotes_the_user_information_of_a_url() {
        let long = "x".repeat(200);
        for user in [
            "u:hunter2",
            "hunter2",
            "u:a@hunter2",
            "u:a/#hunter2",
            "u:hunter2 a",
            &format!("u:hunter2{long}"),
        ] {
            let url = format!("https://{user}@host/p.toml");
            let source = Source::new("", "", format!("key = '{url}'"));
            let quoted = source.error_at(0..3, format!("{url:?} is wrong"));
            let unread = Source::read(url.as_ref()).err().unwrap();
            for error in [quoted.to_string(), unread.to_string()] {
                assert!(error.contains("https://…@host") && !error.contains("hunter2"), "{error}");
            }
        }
    }

    #[test]
    fn the_rest_of_a_message_stays() {
        for (text, shown) in [
            ("\"u:a@b@host\" is wrong", "\"…@host\" is wrong"),
            ("mqtt://u:a@one, mqtt://u:b@two", "mqtt://…@one, mqtt://…@two"),
            ("write tcp://host, without the @", "write tcp://host, without the @"),
            ("SG_ a : 0|8@1+", "SG_ a : 0|8@1+"),
        ] {
            assert_eq!(super::without_user_info(text), shown);
        }
    }
}
