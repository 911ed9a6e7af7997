//! Logs in over a socket, and finds out what kind of server is there.
//!
//! redis-rs's managed clients are not used: they send commands again after a lost connection,
//! which would refund twice.

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, MaybeDone, join_all, maybe_done};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Cmd, FromRedisValue, RedisConnectionInfo, Value, cmd};
use tokio::task::JoinSet;

use super::depth::MAX_BATCHES;
use super::failure::{self, NEEDS_VERSION, SILENT, set_up, unavailable};
use super::movable_socket::Peeker;
use super::socket::Socket;
use super::ticks::timeout_in_ticks;
use crate::Error;
use crate::store::redis::Credentials;
use crate::store::redis::script::EvictionPolicy;
use crate::store::redis::settings::Settings;
use crate::store::redis::url::{Address, Sentinel};

const CREDENTIALS_TIMEOUT: Duration = Duration::from_secs(10);
const OLDEST_VERSION: u32 = 7;

pub(super) struct Connection {
    pub(super) redis: MultiplexedConnection,
    pub(super) address: Arc<Address>,
    pub(super) mode: Mode,
    pub(super) eviction: EvictionPolicy,
    /// The limit for each question.
    timeout: Duration,
    /// Reads and writes while it is polled, and ends when the server hangs up.
    driver: MaybeDone<BoxFuture<'static, ()>>,
    peeker: Peeker,
}

/// What the server says that it is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Standalone,
    Cluster,
    /// It says that it is a proxy, or does not take `HELLO 3` and so may well be one.
    Unknown,
}

impl Connection {
    pub(super) async fn open(
        settings: &Settings,
        socket: Socket,
        address: &Address,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let target = &settings.target;
        let login = credentials(settings).await?;
        let mut questions = vec![cmd("HELLO"), cmd("INFO")];
        questions[0].arg(3);
        questions[1].arg("memory");
        if target.database != 0 {
            questions.push(cmd("SELECT"));
            questions[2].arg(target.database);
        }
        let (mut connection, replies) =
            Self::greet(socket, address, timeout, login, questions).await?;
        let mut replies = replies.into_iter();
        let mut next = || replies.next().unwrap_or(Value::Nil);

        connection.mode = read_hello(address, next())?;
        connection.eviction = EvictionPolicy::from_info(next());
        read::<()>(address, next())?;
        let may_be_node = connection.mode == Mode::Cluster
            || connection.mode == Mode::Unknown && target.is_cluster;
        if target.names_several_servers() && !may_be_node {
            let cause = "the URL names several servers, but this one is not part of a cluster, so \
                         replicas could each pick another; name one, or use `redis+sentinel://`";
            return Err(set_up(address, cause));
        }
        Ok(connection)
    }

    /// Logs in and asks `questions`, all in one round trip.
    async fn greet(
        socket: Socket,
        address: &Address,
        timeout: Duration,
        login: Option<Credentials>,
        mut questions: Vec<Cmd>,
    ) -> Result<(Self, Vec<Value>), Error> {
        let Socket { stream, peeker, handshake_info } = socket;
        // With these settings redis-rs sends nothing of its own.
        let info = RedisConnectionInfo::default().set_skip_set_lib_name();
        let config = AsyncConnectionConfig::new()
            .set_response_timeout(None)
            .set_pipeline_buffer_size(MAX_BATCHES);
        let (redis, driver) = MultiplexedConnection::new_with_config(&info, stream, config)
            .await
            .map_err(|error| failure::of_connection(address, &error))?;
        let mut connection = Self {
            redis,
            address: Arc::new(address.clone()),
            mode: Mode::Unknown,
            eviction: EvictionPolicy::default(),
            timeout,
            driver: maybe_done(Box::pin(driver)),
            peeker,
        };

        if let Some(Credentials { user, password }) = &login {
            questions.insert(0, cmd("AUTH"));
            questions[0].arg(user.as_deref().unwrap_or("default")).arg(password);
        }
        let replies = connection.ask_all(&questions).await;
        let has_hung_up = replies.iter().any(Result::is_err);
        // A server that hangs up may have said why, even before it was asked anything.
        let first_reply = match replies.first() {
            Some(Ok(reply)) => Some(reply.clone()),
            _ => redis::parse_redis_value(&connection.peeker.last_words()).ok(),
        };
        match (first_reply, &login) {
            (Some(Value::ServerError(error)), Some(login)) => {
                return Err(failure::of_login(address, &error, &login.password));
            }
            (Some(Value::ServerError(error)), None) if has_hung_up => {
                return Err(failure::of_command(address, &error));
            }
            _ => {}
        }
        let replies = replies.into_iter().skip(login.is_some().into()).collect::<Result<_, _>>();
        Ok((connection, replies.map_err(|error| handshake_info.explain(address, &error))?))
    }

    /// The server's replies, each of which may be an error of its own.
    pub(super) async fn ask_all(&mut self, questions: &[Cmd]) -> Vec<Result<Value, Error>> {
        let (redis, address, timeout) = (self.redis.clone(), self.address.clone(), self.timeout);
        let ask = async |question: &Cmd| {
            let reply =
                timeout_in_ticks(timeout, redis.clone().send_packed_command(question)).await;
            let reply = reply.ok_or_else(|| unavailable(&address, SILENT))?;
            reply.map_err(|error| failure::of_connection(&address, &error))
        };
        let mut replies = pin!(join_all(questions.iter().map(ask)));
        poll_fn(|cx| {
            let _ends_the_replies_too = self.drive(cx);
            replies.as_mut().poll(cx)
        })
        .await
    }

    pub(super) async fn ask(&mut self, question: &Cmd) -> Result<Value, Error> {
        self.ask_all(std::slice::from_ref(question)).await.pop().unwrap_or(Ok(Value::Nil))
    }

    pub(super) async fn query<T: FromRedisValue>(&mut self, question: &Cmd) -> Result<T, Error> {
        let reply = self.ask(question).await?;
        read(&self.address, reply)
    }

    /// Ready once the connection is closed.
    pub(super) fn drive(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.driver.poll_unpin(cx)
    }

    /// Valid only with nothing in flight, when a readable socket can only mean that it was closed.
    pub(super) fn has_hung_up(&self) -> bool {
        self.peeker.is_readable()
    }
}

pub(super) fn read<T: FromRedisValue>(address: &Address, reply: Value) -> Result<T, Error> {
    match reply {
        Value::ServerError(error) => Err(failure::of_command(address, &error)),
        reply => T::from_redis_value(reply)
            .map_err(|_| unavailable(address, "its reply is not what Redis would say")),
    }
}

fn read_hello(address: &Address, reply: Value) -> Result<Mode, Error> {
    // Nothing here needs RESP3, so a server that has it turned off will do.
    if matches!(&reply, Value::ServerError(error) if failure::is_unsupported(error)) {
        return Ok(Mode::Unknown);
    }
    let hello: HashMap<String, Value> = read(address, reply)?;
    let field = |name| {
        hello
            .get(name)
            .and_then(|value| String::from_redis_value_ref(value).ok())
            .unwrap_or_default()
    };
    let version = field("version");
    let is_old = version
        .split('.')
        .next()
        .and_then(|major| major.parse::<u32>().ok())
        .is_some_and(|major| major < OLDEST_VERSION);
    match (field("mode").as_str(), field("role").as_str()) {
        ("sentinel", _) => Err(Error::config(format!(
            "{address} is a sentinel; use a URL like `redis+sentinel://{address}/mymaster`"
        ))),
        // Envoy answers by itself, with a version that says nothing of the servers behind it.
        _ if field("server").contains("proxy") => Ok(Mode::Unknown),
        _ if is_old => {
            Err(set_up(address, format_args!("its version is {version:?}, and {NEEDS_VERSION}")))
        }
        ("cluster", _) => Ok(Mode::Cluster),
        (_, "replica") => Err(unavailable(address, "it is a read-only replica")),
        _ => Ok(Mode::Standalone),
    }
}

/// Asked for anew on each connection, so that a rotated password is picked up.
async fn credentials(settings: &Settings) -> Result<Option<Credentials>, Error> {
    let from_url = settings.target.login.clone();
    let Some(fetch) = settings.credentials.clone() else { return Ok(from_url) };
    // As a task, so that a panic in the user's function is one failed connection.
    let mut task = JoinSet::from_iter([async move { fetch().await }]);
    let cause = match timeout_in_ticks(CREDENTIALS_TIMEOUT, task.join_next()).await.flatten() {
        Some(Ok(Ok(Credentials { user, password }))) => {
            return Ok(Some(Credentials {
                user: user.or(from_url.and_then(|login| login.user)),
                password,
            }));
        }
        Some(Ok(Err(error))) => format!("failed: {error}"),
        Some(Err(_)) => "panicked".to_owned(),
        None => format!("took more than {CREDENTIALS_TIMEOUT:?}"),
    };
    Err(Error::config(format!("the function that was given to `RedisStore::credentials` {cause}")))
}

pub(super) async fn ask_sentinel(
    socket: Socket,
    address: &Address,
    sentinel: &Sentinel,
    timeout: Duration,
) -> Result<Address, Error> {
    let mut question = cmd("SENTINEL");
    question.arg("GET-MASTER-ADDR-BY-NAME").arg(&sentinel.service);
    let (_, mut replies) =
        Connection::greet(socket, address, timeout, sentinel.login.clone(), vec![question]).await?;
    let primary: Option<(String, u16)> = read(address, replies.pop().unwrap_or(Value::Nil))?;
    let (host, port) = primary.ok_or_else(|| {
        Error::config(format!("the sentinel at {address} knows no service {:?}", sentinel.service))
    })?;
    Ok(Address::Tcp(host, port))
}
