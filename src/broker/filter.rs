//! Topic names and filters (MQTT 3.1.1, section 4.7). The codec checks neither.

pub fn is_topic(topic: &str) -> bool {
    !topic.is_empty() && !topic.contains(['+', '#', '\0'])
}

pub fn is_filter(filter: &str) -> bool {
    let fixed = if filter == "#" { "" } else { filter.strip_suffix("/#").unwrap_or(filter) };
    !filter.is_empty()
        && fixed.split('/').all(|level| level == "+" || !level.contains(['+', '#', '\0']))
}

pub fn matches(filter: &str, topic: &str) -> bool {
    // [MQTT-4.7.2-1]
    if topic.starts_with('$') && filter.starts_with(['+', '#']) {
        return false;
    }
    let mut levels = topic.split('/');
    for wanted in filter.split('/') {
        if wanted == "#" {
            return true;
        }
        if levels.next().is_none_or(|level| wanted != "+" && wanted != level) {
            return false;
        }
    }
    levels.next().is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_match_whole_levels() {
        for (filter, topic, expected) in [
            ("a/#", "a", true),
            ("a/#", "a/b/c", true),
            ("a/+", "a", false),
            ("a/+", "a/", true),
            ("+", "/a", false),
            ("+/+", "/a", true),
            ("#", "$SYS/a", false),
            ("$SYS/#", "$SYS/a", true),
            ("ü/+", "ü/b", true),
            ("a/b", "a/b/c", false),
        ] {
            assert!(is_filter(filter) && is_topic(topic));
            assert_eq!(matches(filter, topic), expected, "{filter} on {topic}");
        }
        assert!(!["", "a#", "a/#/b", "a+", "#/#", "a\0"].into_iter().any(is_filter));
    }
}
