//! Finds the patterns that are well formed but would limit nothing, and spells them right.
//!
//! To axum, `/users/[id]` is plain text. Whoever writes it nearly always means a parameter, as
//! another router has them.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::readings::respell;
use super::segment::Segment;

/// What real paths seldom have, and other routers and regular expressions do.
const FOREIGN: [char; 7] = ['*', '<', '[', ']', '\\', '^', '|'];
const NOT_IN_NAMES: [char; 7] = ['+', '=', '$', ',', '(', ')', '>'];
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

/// `texts` are a path's segments as they were written.
pub(super) fn check(texts: &[&str], segments: &[Segment]) -> Result<(), String> {
    let rewritten = |rewrite: &dyn Fn(&str, bool) -> String| {
        let mut path = String::new();
        for (at, (&text, segment)) in texts.iter().zip(segments).enumerate() {
            let is_last = at + 1 == texts.len();
            path += "/";
            path += &if is_foreign(text, segment) { rewrite(text, is_last) } else { text.into() };
        }
        path
    };
    if texts.iter().zip(segments).any(|(text, segment)| is_foreign(text, segment)) {
        return Err(format!(
            "write a parameter as `{{name}}` and a wildcard as `{{*name}}`, as in `{}`; to match the \
             text itself, write `{}`",
            rewritten(&in_our_syntax),
            rewritten(&|text, _| as_plain_text(text)),
        ));
    }
    let cleaned = without_empty_and_dot_segments(texts);
    if cleaned != texts {
        return Err(format!(
            "clients seldom send `//`, `/.` or `/..`; write `/{}`, which also covers those that do",
            cleaned.join("/")
        ));
    }
    Ok(())
}

fn is_foreign(text: &str, segment: &Segment) -> bool {
    let (start, end) = segment.ends();
    let is_foreign_text = |text: &str| {
        let is_escape =
            |after: &str| after.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
        text.contains(FOREIGN)
            || text.contains(".+")
            || text.ends_with('$')
            || !text.split('%').skip(1).all(is_escape)
    };
    let is_foreign_name =
        |name: &str| name.contains(FOREIGN) || name.contains(NOT_IN_NAMES) || name.contains("..");
    text.starts_with(':')
        || text == "..."
        || is_foreign_text(start)
        || is_foreign_text(end)
        || segment.name().is_some_and(is_foreign_name)
}

/// A guess at what a foreign segment means.
fn in_our_syntax(text: &str, is_last: bool) -> String {
    let text = text.strip_suffix('$').unwrap_or(text);
    if Segment::parse(text).is_ok_and(|segment| !is_foreign(text, &segment)) {
        return text.into();
    }
    let has_extension =
        |&dot: &usize| dot + 1 < text.len() && text[dot + 1..].chars().all(char::is_alphanumeric);
    let (text, extension) =
        text.split_at(text.rfind('.').filter(has_extension).unwrap_or(text.len()));
    let takes_all = ["*", "...", ".+", "+}", "{+"].iter().any(|sign| text.contains(sign));
    let star = if takes_all && is_last && extension.is_empty() { "*" } else { "" };
    let is_named = text.starts_with([':', '*', '{', '<', '$']) || text.ends_with(']');
    let mut words = text.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    let name = words.rfind(|word| word.starts_with(char::is_alphabetic)).filter(|_| is_named);
    format!("{{{star}{}}}{extension}", name.unwrap_or("name"))
}

fn as_plain_text(text: &str) -> String {
    match text {
        "..." => "%2E..".into(),
        _ if text.contains("${") => text.replace('$', "%24"),
        _ => utf8_percent_encode(text, ESCAPED).to_string(),
    }
}

fn without_empty_and_dot_segments<'a>(texts: &[&'a str]) -> Vec<&'a str> {
    let mut kept = Vec::new();
    for (at, &text) in texts.iter().enumerate() {
        match &*respell(text) {
            // A last slash, or a URL within the path.
            "" if at + 1 == texts.len()
                || texts[..at].last().is_some_and(|it| it.ends_with(':')) =>
            {
                kept.push(text)
            }
            "" | "." => {}
            ".." => drop(kept.pop()),
            _ => kept.push(text),
        }
    }
    kept
}
