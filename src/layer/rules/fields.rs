//! The fields of one table in the file, with errors that say where they are.

use super::value::{Flaw, Value};

pub(super) struct Fields<'a> {
    /// As in `limit "login"`.
    location: String,
    entries: &'a [(String, Value)],
}

impl<'a> Fields<'a> {
    /// Fails unless `table` has only `known` fields, and each once.
    pub(super) fn of(table: &'a Value, location: String, known: &[&str]) -> Result<Self, Flaw> {
        let Value::Table(entries) = table else {
            return Err(format!("{location}: expected a table with the fields {}", listed(known)));
        };
        for (at, (name, _)) in entries.iter().enumerate() {
            if !known.contains(&name.as_str()) {
                return Err(format!("{location}: unknown field {name:?}; {}", hint(name, known)));
            }
            if entries[..at].iter().any(|(earlier, _)| earlier == name) {
                return Err(in_field(&location, name, "it is given twice; keep one"));
            }
        }
        Ok(Self { location, entries })
    }

    /// A field with no value, as YAML and JSON can write it, counts as left out.
    pub(super) fn optional<T>(
        &self,
        field: &str,
        read: impl FnOnce(&'a Value) -> Result<T, Flaw>,
    ) -> Result<Option<T>, Flaw> {
        let is_given = |value: &Value| !matches!(value, Value::Nothing);
        Ok(self.present(field, |value| is_given(value).then(|| read(value)).transpose())?.flatten())
    }

    /// Reads a field that is there at all, even with no value.
    pub(super) fn present<T>(
        &self,
        field: &str,
        read: impl FnOnce(&'a Value) -> Result<T, Flaw>,
    ) -> Result<Option<T>, Flaw> {
        let value = self.entries.iter().find(|(name, _)| name == field).map(|(_, value)| value);
        value.map(read).transpose().map_err(|flaw| in_field(&self.location, field, &flaw))
    }

    pub(super) fn required<T>(
        &self,
        field: &str,
        example: &str,
        read: impl FnOnce(&'a Value) -> Result<T, Flaw>,
    ) -> Result<T, Flaw> {
        let missing = || {
            in_field(&self.location, field, &format!("it is missing; add one such as {example}"))
        };
        self.optional(field, read)?.ok_or_else(missing)
    }
}

pub(super) fn in_field(location: &str, field: &str, flaw: &str) -> Flaw {
    format!("{location}, field `{field}`: {flaw}")
}

/// The word that was probably meant, or else all that there are.
pub(super) fn hint(word: &str, known: &[&str]) -> String {
    let word: String = word.to_lowercase().chars().take(64).collect();
    let likeness = |known: &&str| strsim::normalized_damerau_levenshtein(&word, known);
    match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(closest) if likeness(closest) >= 0.6 => format!("did you mean `{closest}`?"),
        _ => format!("expected one of {}", listed(known)),
    }
}

fn listed(words: &[&str]) -> String {
    format!("`{}`", words.join("`, `"))
}
