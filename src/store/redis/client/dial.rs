//! Finds a server that is fit to use, among those that a URL, its sentinels and DNS lead to.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::connection::{Connection, ask_sentinel};
use super::failure::unavailable;
use super::socket::{self, Socket};
use crate::store::redis::settings::Settings;
use crate::store::redis::url::Address;
use crate::{Error, ErrorKind};

/// Tries `addresses` in turn, and rotates the one that worked to the front.
pub(super) async fn any<F: Future<Output = Result<Connection, Error>>>(
    settings: &Settings,
    addresses: &mut [Address],
    timeout: Duration,
    check: impl Fn(Connection) -> F,
) -> Result<Connection, Error> {
    let mut failure = None;
    for _ in 0..addresses.len() {
        match one(settings, &addresses[0], timeout, &check).await {
            Ok(connection) => return Ok(connection),
            Err(error) => failure = Some(more_telling(failure, error)),
        }
        addresses.rotate_left(1);
    }
    Err(failure.unwrap_or_else(|| Error::config("the Redis URL names no server")))
}

/// Connects to the server at `address` or, if that is a sentinel, to the primary that it names. The
/// connection must also pass `check`.
pub(super) async fn one<F: Future<Output = Result<Connection, Error>>>(
    settings: &Settings,
    address: &Address,
    timeout: Duration,
    check: impl Fn(Connection) -> F,
) -> Result<Connection, Error> {
    let address = match &settings.target.sentinel {
        Some(sentinel) => {
            let ask = |socket| ask_sentinel(socket, address, sentinel, timeout);
            &first_to_pass(settings, address, timeout, ask).await?
        }
        None => address,
    };
    let greet =
        |socket| async { check(Connection::open(settings, socket, address, timeout).await?).await };
    first_to_pass(settings, address, timeout, greet).await
}

/// Runs `attempt` on every address of a name at once. A name can list replicas beside their primary, so
/// the first to accept a connection may be of no use.
async fn first_to_pass<T, F: Future<Output = Result<T, Error>>>(
    settings: &Settings,
    address: &Address,
    timeout: Duration,
    attempt: impl Fn(Socket) -> F,
) -> Result<T, Error> {
    let attempt_at = |endpoint| async {
        attempt(socket::open(settings, (address, endpoint), timeout).await?).await
    };
    let mut attempts = FuturesUnordered::new();
    for endpoint in socket::resolve(address).await? {
        attempts.push(attempt_at(endpoint));
    }
    let mut failure = None;
    while let Some(result) = attempts.next().await {
        match result {
            Ok(passed) => return Ok(passed),
            Err(error) => failure = Some(more_telling(failure, error)),
        }
    }
    Err(failure.unwrap_or_else(|| unavailable(address, "its name has no address")))
}

/// A wrong password says more than another address being down.
fn more_telling(earlier: Option<Error>, later: Error) -> Error {
    earlier.filter(|earlier| earlier.kind() == ErrorKind::Config).unwrap_or(later)
}
