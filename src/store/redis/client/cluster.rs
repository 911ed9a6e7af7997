//! Reads which node of a cluster holds which slots.

use std::ops::RangeInclusive;

use redis::cluster_routing::Slot;
use redis::{FromRedisValue, Value};

use super::connection::Connection;
use super::failure::unavailable;
use crate::Error;
use crate::store::redis::url::Address;

/// One range in the reply to `CLUSTER SLOTS`.
#[derive(PartialEq)]
pub(super) struct Shard {
    slots: RangeInclusive<u16>,
    pub(super) primary: Address,
    pub(super) replicas: Vec<Address>,
}

/// The shards in the order of their slots. There is at least one.
pub(super) async fn read_shards(connection: &mut Connection) -> Result<Vec<Shard>, Error> {
    let ranges: Vec<Value> = connection.query(redis::cmd("CLUSTER").arg("SLOTS")).await?;
    let shards = ranges.iter().map(|range| Shard::read(range, &connection.address));
    let shards = shards.collect::<Option<Vec<_>>>().filter(|shards| !shards.is_empty());
    let mut shards = shards.ok_or_else(|| unavailable(&connection.address, "it names no slots"))?;
    shards.sort_by_key(|shard| *shard.slots.start());
    Ok(shards)
}

impl Shard {
    fn read(range: &Value, asked: &Address) -> Option<Self> {
        let [first, last, primary, replicas @ ..] = range.as_sequence()? else { return None };
        let number = |value| u16::from_redis_value_ref(value).ok();
        let address = |node: &Value| {
            let [host, port, ..] = node.as_sequence()? else { return None };
            let host = Option::<String>::from_redis_value_ref(host).ok()?.unwrap_or_default();
            Some(asked.cluster_peer(&host, u16::from_redis_value_ref(port).ok()?))
        };
        Some(Self {
            slots: number(first)?..=number(last)?,
            primary: address(primary)?,
            replicas: replicas.iter().filter_map(address).collect(),
        })
    }

    pub(super) fn slots(&self) -> impl Iterator<Item = Slot> {
        self.slots.clone().filter_map(Slot::new)
    }
}
