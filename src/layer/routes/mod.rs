//! Route patterns, and how a request's path is matched against them.

mod pattern;
mod readings;
mod table;

pub(super) use self::pattern::Pattern;
pub(super) use self::readings::{decode, other_readings};
pub(super) use self::table::{Route, Table};
