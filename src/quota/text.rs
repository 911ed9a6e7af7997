//! Quotas as people type them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::{Nanos, Quota};
use crate::Error;

/// Several times what four windows take when spelled out.
const MAX_TEXT: usize = 512;
const SHAPE: &str = "expected a count and a window, such as `100/min`";
const OUT_OF_RANGE: &str = "the window is out of range";
const NEEDS_UNIT: &str = "the window needs a unit of `ms`, `s`, `min`, `h`, `day` or `week` and \
                          nothing after it, as in `100/min` or `5/15m`";
const RATES: [(&str, &str); 8] = [
    ("rps", "/s"),
    ("qps", "/s"),
    ("rpm", "/min"),
    ("qpm", "/min"),
    ("tpm", "/min"),
    ("rph", "/h"),
    ("rpd", "/day"),
    ("tpd", "/day"),
];
const SECOND: Nanos = 1_000_000_000;

type Flaw = &'static str;

impl FromStr for Quota {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.len() > MAX_TEXT {
            return Err(Error::config("invalid quota: the text is longer than 512 bytes"));
        }
        parse(text).map_err(|flaw| {
            let flaw = laravel_hint(text).unwrap_or(flaw.into());
            Error::config(format!("invalid quota {text:?}: {flaw}"))
        })
    }
}

/// Laravel's `6,1` is six in one minute. It is not taken as that, because `1,500` looks the same.
fn laravel_hint(text: &str) -> Option<String> {
    let (count, minutes) = text.trim().trim_start_matches("throttle:").split_once(',')?;
    let (count, minutes) = (count.trim().parse::<u64>().ok()?, minutes.trim());
    let meant = format!("{count}/{}min", minutes.parse::<u64>().ok()?);
    parse(&meant).ok()?;
    Some(format!(
        "for a count and a number of minutes, write `{meant}`; for one number, write it with no \
         comma and add a window, as in `{count}{minutes}/day`"
    ))
}

fn parse(text: &str) -> Result<Quota, Flaw> {
    let digit_comma_digit = |three: &[u8]| matches!(three, [b'0'..=b'9', b',', b'0'..=b'9']);
    if text.as_bytes().windows(3).any(digit_comma_digit) {
        return Err("a comma between digits could mark thousands, decimals or a second window; \
                    write `1000/day` or `1_000/day`");
    }
    // In Go's `limiter`, `10-M` is ten a minute, and there are no months.
    let text = text.replace("-M", "-m");
    if let Some(after) = after_capital_m(&text) {
        return Err(
            if ["/", "per", "req", "tok", "rp", "qp", "tp"]
                .iter()
                .any(|word| after.trim_start().to_lowercase().starts_with(word))
            {
                "write a count in full or in thousands, as in `1_000_000/day` or `1000k/day`"
            } else {
                "`M` could mean minute or month; write the window as in `10/min` or `10/30d`"
            },
        );
    }
    let text = text.trim().trim_matches(['"', '\'']).replace(['\n', '|'], ";").to_lowercase();
    let text = RATES.iter().fold(text, |text, (rate, window)| text.replace(rate, window));
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ").replace(" and ", ";");
    let text = text.replace(" then ", ";").replace(" ban ", ";ban ");
    let parts = text.split([',', ';']).map(str::trim).filter(|part| !part.is_empty());
    let (bans, windows): (Vec<_>, Vec<_>) = parts.partition(|part| part.contains("ban"));
    let (first, others) = windows.split_first().ok_or(SHAPE)?;
    let join = |quota: Quota, window: &&str| quota.checked_and(parse_window(window)?);
    let quota = others.iter().try_fold(parse_window(first)?, join)?;
    match bans[..] {
        [] => Ok(quota),
        [ban] => quota.checked_ban(parse_ban(ban)?),
        _ => Err("a quota has at most one ban"),
    }
}

/// What follows the first `M` that is a word by itself.
fn after_capital_m(text: &str) -> Option<&str> {
    let halves = text.match_indices('M').map(|(at, _)| (&text[..at], &text[at + 1..]));
    let mut alone = halves.filter(|(before, after)| {
        !before.ends_with(char::is_alphabetic) && !after.starts_with(char::is_alphabetic)
    });
    alone.next().map(|(_, after)| after)
}

fn parse_ban(text: &str) -> Result<Duration, Flaw> {
    const BAN_SHAPE: &str = "a ban stands by itself and has a length, as in `5/15m, ban 1h`";
    let length = text.strip_prefix("ban").or(text.strip_suffix("ban")).ok_or(BAN_SHAPE)?;
    let length = length.trim_start_matches([' ', ':', '=']).trim_start_matches("for ");
    parse_length(length).map_err(|flaw| if flaw == NEEDS_UNIT { BAN_SHAPE } else { flaw })
}

fn parse_window(text: &str) -> Result<Quota, Flaw> {
    const IN_FLIGHT: [&str; 5] = ["in flight", "in-flight", "in_flight", "inflight", "concurrent"];
    if let Some((count, rest)) = IN_FLIGHT.into_iter().find_map(|word| text.split_once(word)) {
        return match rest.trim() {
            "" | "request" | "requests" => Quota::checked_in_flight(parse_count(count)?),
            _ => Err("a quota in flight has a count and nothing more, as in `4 in flight`"),
        };
    }
    let (count, rest) = ["/", "per", " every ", " in ", " a ", " an ", "-"]
        .into_iter()
        .find_map(|separator| text.split_once(separator))
        .ok_or(SHAPE)?;
    let (length, slot) = rest.split_once('@').map_or((rest, None), |(l, s)| (l, Some(s)));
    let quota = Quota::checked_new(parse_count(count)?, parse_length(length)?)?;
    slot.map_or(Ok(quota), |slot| quota.checked_resolution(parse_length(slot)?))
}

fn parse_count(text: &str) -> Result<u64, Flaw> {
    let text = text.trim();
    let (number, noun) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let digits = number.trim_end().replace('_', "");
    if digits.contains('.') {
        return Err("a dot in the count could mark thousands or decimals; write a whole number, \
                    such as `1000/day` or `3/2s`");
    }
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err("the count must be a whole number, 0 or more, such as `1000` or `1_000`");
    }
    let (scale, noun) = noun.strip_prefix('k').map_or((1, noun), |noun| (1_000, noun.trim_start()));
    const NOUNS: [&str; 8] = ["", "r", "req", "request", "call", "time", "attempt", "token"];
    if !NOUNS
        .iter()
        .any(|known| noun == *known || !known.is_empty() && noun.strip_suffix('s') == Some(known))
    {
        return Err(
            "the count may be followed only by `k` or a word such as `requests`, as in `10k/day`",
        );
    }
    // Digits fail to parse only by overflow, which the range check then names.
    Ok(digits.parse().unwrap_or(u64::MAX).saturating_mul(scale))
}

fn parse_length(text: &str) -> Result<Duration, Flaw> {
    let text = text.trim().replace('_', "");
    let is_calendar = |unit: &str| unit.starts_with("mo") || unit.starts_with('y');
    if text.split(|c: char| !c.is_alphabetic()).any(is_calendar) {
        return Err("months and years vary in length; write days, such as `30d` or `365d`");
    }
    // humantime would read `1 5m` as fifteen minutes.
    if text.as_bytes().windows(3).any(|three| matches!(three, [b'0'..=b'9', b' ', b'0'..=b'9'])) {
        return Err("two numbers stand side by side in the window; give each a unit");
    }
    // Ten years are 18 digits of nanoseconds, and humantime panics on some sums that take more.
    if text.bytes().filter(u8::is_ascii_digit).count() > 18 {
        return Err(OUT_OF_RANGE);
    }
    let implied_one = if text.starts_with(char::is_alphabetic) { "1" } else { "" };
    match humantime::parse_duration(&format!("{implied_one}{text}")) {
        Ok(length) => Ok(length),
        Err(humantime::DurationError::NumberOverflow) => Err(OUT_OF_RANGE),
        Err(_) => Err(NEEDS_UNIT),
    }
}

/// A length in the largest unit that divides it, such as `15m`.
pub(crate) struct Span(pub(crate) Nanos);

impl Span {
    pub(crate) fn in_largest_unit(&self) -> (u64, &'static str) {
        const UNITS: [(Nanos, &str); 6] = [
            (86_400 * SECOND, "d"),
            (3_600 * SECOND, "h"),
            (60 * SECOND, "m"),
            (SECOND, "s"),
            (1_000_000, "ms"),
            (1_000, "us"),
        ];
        let divides = |(size, _): &(Nanos, &str)| self.0.is_multiple_of(*size);
        let (size, unit) = UNITS.into_iter().find(divides).unwrap_or((1, "ns"));
        (self.0 / size, unit)
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (count, unit) = self.in_largest_unit();
        write!(f, "{count}{unit}")
    }
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_in_flight {
            return write!(f, "{} in flight", self.longest().limit);
        }
        for (index, window) in self.windows().iter().enumerate() {
            let separator = if index == 0 { "" } else { ", " };
            let span = Span(window.length).to_string();
            let length = match span.as_str() {
                "1s" => "s",
                "1m" => "min",
                "1h" => "hour",
                "1d" => "day",
                other => other,
            };
            write!(f, "{separator}{}/{length}", window.limit)?;
            if !window.is_exact() {
                write!(f, " @ {}", Span(window.slot))?;
            }
        }
        if self.ban > 0 {
            write!(f, ", ban {}", Span(self.ban))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Quota({self})")
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for Quota {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Quota {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
