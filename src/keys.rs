use std::borrow::Cow;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use sha2::{Digest, Sha256};

/// Whose budget a request is charged to.
///
/// A key is made from text or bytes, an integer, an address, a network, or a tuple of those. Keys
/// of different kinds never match, so a header cannot pose as an address. Equal integers match,
/// whatever their types; for a UUID, give its `u128`. Up to 15 bytes are held by value, and anything
/// longer as 120 bits of its SHA-256. `Debug` shows none of it.
///
/// An [`IpAddr`] makes the same key as [`ClientIp`](crate::key::ClientIp) does by default: IPv4
/// inside IPv6 is unwrapped, and IPv6 is grouped by /56. Give an [`IpNet`] for any other grouping.
/// The port of a [`SocketAddr`] does not count.
///
/// ```
/// use std::net::IpAddr;
/// use tower_sliding_window::Key;
///
/// let address: IpAddr = "192.0.2.1".parse()?;
/// assert_eq!(Key::from(address), Key::from("::ffff:192.0.2.1".parse::<IpAddr>()?));
/// assert_ne!(Key::from(address), Key::from("192.0.2.1"));
/// assert_ne!(Key::from(("a", "bc")), Key::from(("ab", "c")));
/// # Ok::<(), std::net::AddrParseError>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key(
    /// The top byte is the kind, and the other 15 are the value.
    pub(crate) u128,
);

/// These numbers feed the names of Redis keys, so they are part of the stored format.
/// Kinds 0 to 15 are text of that length.
#[derive(Clone, Copy)]
enum Kind {
    LongText = 16,
    Number = 17,
    Global = 18,
    Tuple = 19,
    Fallback = 20,
    Ipv4 = 21,
    Ipv6 = 22,
    LongIpv6 = 23,
    LongNumber = 24,
}

const VALUE_BYTES: usize = 15;
const VALUE_BITS: u32 = 120;
/// Marks the key of a log of slots in flight. No `Kind` sets this bit.
const IN_FLIGHT: u128 = 1 << 127;

impl Key {
    /// Providers commonly hand a /56 to one customer, who can then use any address in it.
    pub(crate) const DEFAULT_IPV6_PREFIX: u8 = 56;

    pub(crate) const GLOBAL: Self = Self::of(Kind::Global, 0);

    #[inline]
    const fn of(kind: Kind, value: u128) -> Self {
        Self((kind as u128) << VALUE_BITS | value)
    }

    fn digest(kind: Kind, bytes: &[u8]) -> Self {
        let mut value = [0; 16];
        value[..VALUE_BYTES].copy_from_slice(&Sha256::digest(bytes)[..VALUE_BYTES]);
        Self::of(kind, u128::from_le_bytes(value))
    }

    fn join<const N: usize>(kind: Kind, parts: [Self; N]) -> Self {
        Self::digest(kind, parts.map(|part| part.0.to_le_bytes()).as_flattened())
    }

    #[inline]
    fn number(is_negative: bool, magnitude: u128) -> Self {
        const SIGN: u32 = VALUE_BITS - 1;
        if magnitude < 1 << SIGN {
            return Self::of(Kind::Number, u128::from(is_negative) << SIGN | magnitude);
        }
        Self::join(Kind::LongNumber, [Self(is_negative.into()), Self(magnitude)])
    }

    #[inline]
    pub(crate) fn address(address: IpAddr, ipv6_prefix: u8) -> Self {
        match unwrap_ipv4(address) {
            IpAddr::V4(address) => Self::ipv4(address, 32),
            IpAddr::V6(address) => Self::ipv6(address, ipv6_prefix),
        }
    }

    #[inline]
    fn ipv4(network: Ipv4Addr, prefix: u8) -> Self {
        Self::of(Kind::Ipv4, u128::from(network.to_bits()) << 8 | u128::from(prefix))
    }

    fn ipv6(address: Ipv6Addr, prefix: u8) -> Self {
        let network = address.to_bits().unbounded_shr(128 - u32::from(prefix));
        if u32::from(prefix) + 8 <= VALUE_BITS {
            return Self::of(Kind::Ipv6, network << 8 | u128::from(prefix));
        }
        let mut bytes = [prefix; 17];
        bytes[..16].copy_from_slice(&network.to_le_bytes());
        Self::digest(Kind::LongIpv6, &bytes)
    }

    /// Separates a key from the `place`th fallback of an `.or(..)` from the same value found by
    /// another extractor. Addresses and the global key stay as they are.
    pub(crate) fn into_fallback(self, place: u64) -> Self {
        let kind = (self.0 >> VALUE_BITS) as u8;
        let is_address = (Kind::Ipv4 as u8..=Kind::LongIpv6 as u8).contains(&kind);
        if is_address || self == Self::GLOBAL {
            self
        } else {
            Self::join(Kind::Fallback, [place.into(), self])
        }
    }

    /// The key under which slots in flight are counted, apart from this key's windows.
    #[inline]
    pub(crate) fn in_flight(self) -> Self {
        Self(self.0 | IN_FLIGHT)
    }
}

/// Extracts the IPv4 address from `::ffff:a.b.c.d` (dual-stack) and `64:ff9b::a.b.c.d` (NAT64).
#[inline]
fn unwrap_ipv4(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if v6.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        other => other.to_canonical(),
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

impl From<&[u8]> for Key {
    #[inline]
    fn from(bytes: &[u8]) -> Self {
        if bytes.len() > VALUE_BYTES {
            return Self::digest(Kind::LongText, bytes);
        }
        let mut key = [0; 16];
        key[..bytes.len()].copy_from_slice(bytes);
        key[VALUE_BYTES] = bytes.len() as u8;
        Self(u128::from_le_bytes(key))
    }
}

impl<const N: usize> From<&[u8; N]> for Key {
    fn from(bytes: &[u8; N]) -> Self {
        bytes.as_slice().into()
    }
}

impl From<&str> for Key {
    #[inline]
    fn from(text: &str) -> Self {
        text.as_bytes().into()
    }
}

/// Implements `From` for each of some types, as the key of another value.
macro_rules! same_key_as {
    ($($source:ty),+ => |$value:ident| $other:expr) => {$(
        impl From<$source> for Key {
            #[inline]
            fn from($value: $source) -> Self {
                $other.into()
            }
        }
    )+};
}

same_key_as!(&String, String, Box<str>, Arc<str>, Cow<'_, str> => |text| text.as_bytes());
same_key_as!(Vec<u8> => |bytes| bytes.as_slice());
same_key_as!(u8, u16, u32, u64, usize => |number| number as u128);
same_key_as!(i8, i16, i32, i64, isize => |number| number as i128);
same_key_as!(Ipv4Addr, Ipv6Addr => |address| IpAddr::from(address));
same_key_as!(SocketAddr => |socket| socket.ip());
same_key_as!(Ipv4Net, Ipv6Net => |network| IpNet::from(network));

impl From<u128> for Key {
    #[inline]
    fn from(number: u128) -> Self {
        Self::number(false, number)
    }
}

impl From<i128> for Key {
    #[inline]
    fn from(number: i128) -> Self {
        Self::number(number < 0, number.unsigned_abs())
    }
}

impl From<IpAddr> for Key {
    #[inline]
    fn from(address: IpAddr) -> Self {
        Self::address(address, Self::DEFAULT_IPV6_PREFIX)
    }
}

impl From<IpNet> for Key {
    fn from(network: IpNet) -> Self {
        match network {
            IpNet::V4(network) => Self::ipv4(network.network(), network.prefix_len()),
            IpNet::V6(network) => Self::ipv6(network.network(), network.prefix_len()),
        }
    }
}

impl<A: Into<Key>, B: Into<Key>> From<(A, B)> for Key {
    fn from((a, b): (A, B)) -> Self {
        Self::join(Kind::Tuple, [a.into(), b.into()])
    }
}

impl<A: Into<Key>, B: Into<Key>, C: Into<Key>> From<(A, B, C)> for Key {
    fn from((a, b, c): (A, B, C)) -> Self {
        Self::join(Kind::Tuple, [a.into(), b.into(), c.into()])
    }
}
