//! Opens connections, and says what Redis's errors mean for a limiter.
//!
//! redis-rs's managed clients are not used: they send commands again after a lost connection,
//! which would charge or refund twice.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, IntoConnectionInfo, ProtocolVersion, PushInfo,
    RedisConnectionInfo, RedisError, RedisResult, Value,
};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::store::redis::Settings;
use crate::store::redis::url::{Address, Sentinel};
use crate::{Error, ErrorKind};

/// DNS and TLS can take longer than a call may wait. The call gives up; the connection goes on.
const MIN_CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct Connection {
    pub(super) redis: MultiplexedConnection,
    pub(super) address: Arc<Address>,
    pub(super) is_cluster: bool,
    /// We subscribe to nothing, so all that arrives here is word that the connection is gone.
    notices: Arc<UnboundedReceiver<PushInfo>>,
    retired: Arc<AtomicBool>,
}

impl Connection {
    /// Connects to the server at `address` or, if that is a sentinel, to the primary that it names.
    pub(super) async fn open(settings: &Settings, address: &Address) -> Result<Self, Error> {
        let address = match &settings.target.sentinel {
            Some(sentinel) => &ask_sentinel(settings, address, sentinel).await?,
            None => address,
        };
        let greet = async {
            let mut connection = dial(settings, address, &settings.target.login).await?;
            let hello: HashMap<String, Value> =
                redis::cmd("HELLO").query_async(&mut connection.redis).await?;
            let says = |field: &str, text: &str| {
                hello.get(field).is_some_and(|value| *value == Value::BulkString(text.into()))
            };
            connection.is_cluster = says("mode", "cluster");
            Ok((says("mode", "sentinel"), says("role", "replica"), connection))
        };
        match within(settings, address, greet).await? {
            (true, ..) => Err(Error::config(format!(
                "{address} is a sentinel; use a URL like `redis+sentinel://{address}/mymaster`"
            ))),
            (_, true, connection) if !connection.is_cluster => {
                Err(unavailable(address, "it is a read-only replica"))
            }
            (.., connection) => Ok(connection),
        }
    }

    /// Whether the server has hung up, as it does on idle clients. Knowing that before sending
    /// saves a call from failing in a way that cannot be retried.
    pub(super) fn is_closed(&self) -> bool {
        self.notices.is_closed() || !self.notices.is_empty() || self.retired.load(Relaxed)
    }

    /// Has the next batch open a new connection. Returns whether this is the first to say so.
    pub(super) fn retire(&self) -> bool {
        !self.retired.swap(true, Relaxed)
    }
}

async fn ask_sentinel(
    settings: &Settings,
    address: &Address,
    sentinel: &Sentinel,
) -> Result<Address, Error> {
    let ask = async {
        let mut connection = dial(settings, address, &sentinel.login).await?;
        let mut question = redis::cmd("SENTINEL");
        question.arg("GET-MASTER-ADDR-BY-NAME").arg(&sentinel.service);
        question.query_async::<Option<(String, u16)>>(&mut connection.redis).await
    };
    let (host, port) = within(settings, address, ask).await?.ok_or_else(|| {
        Error::config(format!("the sentinel at {address} knows no service {:?}", sentinel.service))
    })?;
    Ok(Address::Tcp(host, port))
}

async fn within<T>(
    settings: &Settings,
    address: &Address,
    step: impl Future<Output = RedisResult<T>>,
) -> Result<T, Error> {
    match tokio::time::timeout(settings.timeout.max(MIN_CONNECT_TIMEOUT), step).await {
        Ok(result) => result.map_err(|error| classify(address, &error)),
        Err(_) => Err(unavailable(address, "connecting timed out")),
    }
}

async fn dial(
    settings: &Settings,
    address: &Address,
    login: &RedisConnectionInfo,
) -> RedisResult<Connection> {
    let endpoint = match address.clone() {
        Address::Unix(path) => ConnectionAddr::Unix(path),
        Address::Tcp(host, port) if settings.target.tls => {
            ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None }
        }
        Address::Tcp(host, port) => ConnectionAddr::Tcp(host, port),
    };
    // Keepalive stops a NAT from silently dropping an idle connection.
    let keepalive = redis::io::tcp::socket2::TcpKeepalive::new().with_time(Duration::from_secs(60));
    let info = endpoint
        .into_connection_info()?
        .set_tcp_settings(TcpSettings::default().set_nodelay(true).set_keepalive(keepalive))
        .set_redis_settings(
            login.clone().set_protocol(ProtocolVersion::RESP3).set_skip_set_lib_name(),
        );

    #[cfg(feature = "redis-tls")]
    let client =
        if settings.target.tls { tls_client(settings, info)? } else { Client::open(info)? };
    #[cfg(not(feature = "redis-tls"))]
    let client = Client::open(info)?;

    let (notify, notices) = unbounded_channel();
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(None)
        .set_response_timeout(None)
        .set_push_sender(notify);
    Ok(Connection {
        redis: client.get_multiplexed_async_connection_with_config(&config).await?,
        address: Arc::new(address.clone()),
        is_cluster: false,
        notices: Arc::new(notices),
        retired: Arc::default(),
    })
}

#[cfg(feature = "redis-tls")]
fn tls_client(settings: &Settings, info: redis::ConnectionInfo) -> RedisResult<Client> {
    // rustls panics without a default provider. A program that has chosen its own keeps it.
    let _already_chosen = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let root_cert = settings.root_certificates.clone();
    Client::build_with_tls(info, redis::TlsCertificates { client_tls: None, root_cert })
}

pub(super) fn unavailable(server: impl std::fmt::Display, cause: &str) -> Error {
    Error::new(ErrorKind::StoreUnavailable, format!("Redis at {server} is unavailable: {cause}"))
}

/// Tells what will pass from what someone must fix. Errors from inside a script have no code of
/// their own, so this goes by the text.
pub(super) fn classify(address: &Address, error: &RedisError) -> Error {
    const DAMAGE: [&str; 3] = ["DAMAGED", "WRONGTYPE", "no such key"];
    const SET_UP: [&str; 14] = [
        "WRONGPASS",
        "NOAUTH",
        "NOPERM",
        "no permissions",
        "ACL",
        "can't run this command",
        "can't access",
        "not allowed from script",
        "unknown command",
        "Unknown Redis command",
        "Error compiling script",
        "invalid peer certificate",
        "DB index is out of range",
        "not allowed in cluster mode",
    ];
    let text = error.to_string();
    let mentions = |signs: &[&str]| signs.iter().any(|sign| text.contains(sign));
    if mentions(&DAMAGE) {
        let message = format!(
            "Redis at {address} holds a foreign or damaged value under this key; \
             `Limiter::reset` removes it"
        );
        return Error::new(ErrorKind::StoreDamaged, message);
    }
    let is_client_set_up = matches!(
        error.kind(),
        redis::ErrorKind::AuthenticationFailed
            | redis::ErrorKind::InvalidClientConfig
            | redis::ErrorKind::Server(redis::ServerErrorKind::NoPerm)
    );
    if text.contains("HELLO") && mentions(&["unknown command", "support"]) {
        // This reply quotes the command's arguments, and one of them is the password.
        return Error::config(format!(
            "{address} does not speak RESP3; Redis 7.0 or later is needed"
        ));
    }
    if is_client_set_up || mentions(&SET_UP) {
        return Error::config(format!(
            "Redis at {address} is set up wrongly for this client: {text}"
        ));
    }
    unavailable(address, &text)
}
