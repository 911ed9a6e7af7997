//! What stands between two slashes of a pattern.

use super::readings::respell;

#[derive(Clone, PartialEq)]
pub(super) enum Segment {
    Literal(String),
    Parameter { prefix: String, name: String, suffix: String },
    Wildcard { prefix: String, name: String },
}

impl Segment {
    /// Reads text, with at most one `{name}` or `{*name}` in it. `{{` and `}}` are plain braces.
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        let (prefix, rest) = split_at_brace(text);
        if rest.is_empty() {
            return Ok(Self::Literal(prefix));
        }
        let parameter = rest.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        let (name, after) = parameter.ok_or("a brace has no partner; write a plain one twice")?;
        let (suffix, rest) = split_at_brace(after);
        if !rest.is_empty() || name.contains('{') {
            return Err("a segment can have one parameter; write a plain brace twice");
        }
        match name.strip_prefix('*') {
            _ if matches!(name, "" | "*") => Err("a parameter needs a name, as in `{id}`"),
            _ if name.contains(':') => Err("a parameter takes no type or regular expression"),
            Some(_) if !suffix.is_empty() => Err(WILDCARD_IS_LAST),
            Some(name) => Ok(Self::Wildcard { prefix, name: name.into() }),
            None => Ok(Self::Parameter { prefix, name: name.into(), suffix }),
        }
    }

    pub(super) fn name(&self) -> Option<&str> {
        match self {
            Self::Literal(_) => None,
            Self::Parameter { name, .. } | Self::Wildcard { name, .. } => Some(name),
        }
    }

    /// Its fixed text at the start and at the end.
    pub(super) fn ends(&self) -> (&str, &str) {
        match self {
            Self::Literal(text) => (text, text),
            Self::Parameter { prefix, suffix, .. } => (prefix, suffix),
            Self::Wildcard { prefix, .. } => (prefix, ""),
        }
    }

    pub(super) fn is_wildcard(&self) -> bool {
        matches!(self, Self::Wildcard { .. })
    }

    /// The segment as it stands in a path that has been cleaned.
    pub(super) fn respelled(&self) -> Self {
        match self {
            Self::Literal(text) => Self::Literal(respell(text)),
            Self::Parameter { prefix, name, suffix } => Self::Parameter {
                prefix: respell(prefix),
                name: name.clone(),
                suffix: respell(suffix),
            },
            Self::Wildcard { prefix, name } => {
                Self::Wildcard { prefix: respell(prefix), name: name.clone() }
            }
        }
    }

    /// The segment without its name. A wildcard sorts below a parameter, and that below any text.
    pub(super) fn shape(&self) -> String {
        match self {
            Self::Literal(text) => format!("/{text}"),
            Self::Parameter { prefix, suffix, .. } => format!("/{prefix}\u{1}{suffix}\u{2}"),
            Self::Wildcard { prefix, .. } => format!("/{prefix}\u{0}"),
        }
    }
}

pub(super) const WILDCARD_IS_LAST: &str = "nothing can follow a wildcard; write it last, as in \
                                           `/files/{*path}`";

/// The text before the first brace that is not doubled, and the rest.
fn split_at_brace(mut text: &str) -> (String, &str) {
    let mut plain = String::new();
    while let Some(at) = text.find(['{', '}']) {
        if !["{{", "}}"].iter().any(|pair| text[at..].starts_with(pair)) {
            return (plain + &text[..at], &text[at..]);
        }
        plain += &text[..=at];
        text = &text[at + 2..];
    }
    (plain + text, "")
}
