//! An untyped value from the file, in any serde format.
//!
//! A limit is read whole before it is checked, so that an error can name it wherever its `name`
//! stands. The readers here take every form in which a format or a person may give the same thing.

use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};

/// The most entries in one field of a limit.
const MAX_ENTRIES: usize = 1_000;

/// What is wrong, and how to put it right.
pub(super) type Flaw = String;

pub(super) enum Value {
    Nothing,
    /// Also a number or a boolean.
    Text(String),
    List(Vec<Value>),
    /// In the file's order, repeats included.
    Table(Vec<(String, Value)>),
}

impl Value {
    /// `example` shows what is expected instead.
    pub(super) fn text(&self, example: &str) -> Result<&str, Flaw> {
        match self {
            Self::Text(text) if !text.trim().is_empty() => Ok(text.trim()),
            Self::Text(_) | Self::Nothing => {
                Err(format!("it is empty; write one such as {example}"))
            }
            _ => Err(format!("expected one value, such as {example}")),
        }
    }

    /// A list of texts, or one.
    pub(super) fn texts(&self, example: &str) -> Result<Vec<&str>, Flaw> {
        match self {
            Self::List(items) => within_bounds(items)?.iter().map(|it| it.text(example)).collect(),
            one => Ok(vec![one.text(example)?]),
        }
    }

    /// As [`Self::texts`], where commas can separate them too.
    pub(super) fn words(&self, example: &str) -> Result<Vec<&str>, Flaw> {
        let words =
            self.texts(example)?.into_iter().flat_map(|text| text.split(',').map(str::trim));
        let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
        within_bounds(&words)?;
        Ok(words)
    }

    pub(super) fn entries(&self, example: &str) -> Result<&[(String, Value)], Flaw> {
        match self {
            Self::Table(entries) => within_bounds(entries),
            _ => Err(format!("expected a table, such as {example}")),
        }
    }

    pub(super) fn number(&self, most: u64) -> Result<u64, Flaw> {
        let text = self.text("1")?;
        let number = text.replace('_', "").parse().ok().filter(|number| *number <= most);
        number.ok_or_else(|| format!("{text:?} is not a whole number from 0 to {most}"))
    }

    pub(super) fn boolean(&self) -> Result<bool, Flaw> {
        match &*self.text("true")?.to_lowercase() {
            "true" | "yes" | "on" => Ok(true),
            "false" | "no" | "off" => Ok(false),
            other => Err(format!("expected true or false, not {other:?}")),
        }
    }
}

fn within_bounds<T>(entries: &[T]) -> Result<&[T], Flaw> {
    let too_many = || format!("it has {} entries, and can have {MAX_ENTRIES}", entries.len());
    Some(entries).filter(|_| entries.len() <= MAX_ENTRIES).ok_or_else(too_many)
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue)
    }
}

struct AnyValue;

macro_rules! visit_as_text {
    ($($method:ident($source:ty)),+) => {$(
        fn $method<E: Error>(self, value: $source) -> Result<Value, E> {
            Ok(Value::Text(value.to_string()))
        }
    )+};
}

impl<'de> Visitor<'de> for AnyValue {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a number, a list or a table")
    }

    visit_as_text!(
        visit_str(&str),
        visit_bool(bool),
        visit_u64(u64),
        visit_i64(i64),
        visit_f64(f64)
    );

    fn visit_unit<E: Error>(self) -> Result<Value, E> {
        Ok(Value::Nothing)
    }

    fn visit_none<E: Error>(self) -> Result<Value, E> {
        Ok(Value::Nothing)
    }

    fn visit_some<D: Deserializer<'de>>(self, value: D) -> Result<Value, D::Error> {
        Value::deserialize(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let items = std::iter::from_fn(|| list.next_element().transpose());
        items.collect::<Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<Value, A::Error> {
        let mut entries = Vec::new();
        while let Some((name, value)) = table.next_entry::<String, Value>()? {
            entries.push((name.trim().to_owned(), value));
        }
        Ok(Value::Table(entries))
    }
}
