//! The peer on Redis: the usual sorted-set script, with its calls pipelined on one connection.

use std::fmt::Display;
use std::sync::Arc;

use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{IntoConnectionInfo, Script};
use tower_sliding_window::Quota;
use tower_sliding_window::store::Window;

#[derive(Clone)]
pub struct SortedSet {
    connection: MultiplexedConnection,
    script: Arc<Script>,
    window: Window,
}

impl SortedSet {
    /// It enforces the longest window of `quota` only, exactly, and knows no costs.
    pub async fn connect(url: &str, quota: Quota) -> Self {
        let info = url.into_connection_info().unwrap();
        let client =
            redis::Client::open(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)));
        Self {
            connection: client.unwrap().get_multiplexed_async_connection().await.unwrap(),
            script: Script::new(include_str!("sorted_set.lua")).into(),
            window: *quota.windows().last().unwrap(),
        }
    }

    pub async fn admits(&mut self, key: impl Display) -> bool {
        // As long as the UUID that the recipe uses to keep members apart.
        let member = format!("{:036x}", fastrand::u128(..));
        let mut call = self.script.key(format!("api:{key}"));
        call.arg(self.window.limit()).arg(self.window.length().as_millis() as u64).arg(member);
        call.invoke_async::<(bool, u64, u64)>(&mut self.connection).await.unwrap().0
    }
}
