//! Route patterns, and how a request's path is matched against them.

mod matched;
mod mistakes;
#[cfg(feature = "serde")]
pub(super) mod overlap;
mod pattern;
mod readings;
mod segment;
mod table;

pub(super) use self::matched::has_own_parameter;
pub(super) use self::pattern::Pattern;
pub(super) use self::readings::{Sent, decode, other_readings};
pub(super) use self::table::{Route, Table};
