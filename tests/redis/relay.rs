//! A relay before a real server, which plays a distant, slow, faulty or hosted one.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

type Command = Vec<Vec<u8>>;
type Rewrite = Arc<dyn Fn(Command) -> Command + Send + Sync>;

#[derive(Clone, Default)]
struct Script {
    delay: Duration,
    /// The pause after each piece of a reply.
    pace: Duration,
    is_holding: bool,
    cuts: u32,
    is_cut: bool,
    rewrite: Option<Rewrite>,
    swap: Option<(String, String)>,
}

pub struct Relay {
    pub url: String,
    script: Arc<Mutex<Script>>,
    /// Its own, so that a test can stall the runtime of its callers.
    runtime: Option<Runtime>,
}

impl Relay {
    pub fn before(port: u16) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let script = Arc::<Mutex<Script>>::default();
        let shared = script.clone();
        runtime.spawn(async move {
            let listener = TcpListener::from_std(listener).unwrap();
            while let Ok((client, _)) = listener.accept().await
                && !shared.lock().unwrap().is_cut
            {
                tokio::spawn(relay(client, port, shared.clone()));
            }
        });
        Self { url, script, runtime: Some(runtime) }
    }

    fn set(&self, change: impl FnOnce(&mut Script)) -> &Self {
        change(&mut self.script.lock().unwrap());
        self
    }

    pub fn delay(&self, round_trip: Duration) -> &Self {
        self.set(|script| script.delay = round_trip)
    }

    /// Passes replies on at 4 kB in each `pause`, like a server that is slow but never silent.
    pub fn pace(&self, pause: Duration) -> &Self {
        self.set(|script| script.pace = pause)
    }

    pub fn hold_replies(&self, is_holding: bool) -> &Self {
        self.set(|script| script.is_holding = is_holding)
    }

    /// Cuts a connection when the server's next reply arrives.
    pub fn lose_next_reply(&self) -> &Self {
        self.set(|script| script.cuts += 1)
    }

    /// Passes nothing more from the server, and takes no connection, as if the client had died. Whatever
    /// the client has not sent yet never arrives.
    pub fn cut(&self) -> &Self {
        self.set(|script| script.is_cut = true)
    }

    /// Changes the commands of new connections.
    pub fn rewrite(&self, rewrite: impl Fn(Command) -> Command + Send + Sync + 'static) -> &Self {
        self.set(|script| script.rewrite = Some(Arc::new(rewrite)))
    }

    /// Has the server answer the commands that start with `name` with this error.
    pub fn reject(&self, name: &'static str, error: &'static str) -> &Self {
        let instead = ["EVAL", "return redis.error_reply(ARGV[1])", "0", error].map(Vec::from);
        self.rewrite(move |command| {
            if command[0].starts_with(name.as_bytes()) { instead.to_vec() } else { command }
        })
    }

    /// Changes a field of the reply to `HELLO`.
    pub fn claim(&self, field: &str, truth: &str, claim: &str) -> &Self {
        let entry = |value: &str| format!("{field}\r\n${}\r\n{value}\r\n", value.len());
        self.set(|script| script.swap = Some((entry(truth), entry(claim))))
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.runtime.take().unwrap().shutdown_background();
    }
}

async fn relay(mut client: TcpStream, port: u16, script: Arc<Mutex<Script>>) -> io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, mut to_client), (mut from_server, to_server)) =
        (client.split(), server.split());
    let now = || script.lock().unwrap().clone();
    let (in_transit, mut arriving) = mpsc::unbounded_channel();

    let read_replies = async {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let length = from_server.read(&mut buffer).await?;
            let mut script = script.lock().unwrap();
            if length == 0 || script.cuts > 0 || script.is_cut {
                script.cuts = script.cuts.saturating_sub(u32::from(length > 0));
                return Ok(());
            }
            let mut bytes = buffer[..length].to_vec();
            if let Some((truth, claim)) = &script.swap
                && let Some(at) =
                    bytes.windows(truth.len()).position(|part| part == truth.as_bytes())
            {
                bytes.splice(at..at + truth.len(), claim.bytes());
            }
            let _ = in_transit
                .send(((!script.delay.is_zero()).then(|| Instant::now() + script.delay), bytes));
        }
    };
    let write_replies = async {
        while let Some((due, bytes)) = arriving.recv().await {
            if let Some(due) = due {
                sleep_until(due).await;
            }
            while now().is_holding {
                sleep(Duration::from_millis(1)).await;
            }
            let pace = now().pace;
            if pace.is_zero() {
                to_client.write_all(&bytes).await?;
                continue;
            }
            for piece in bytes.chunks(4_096) {
                to_client.write_all(piece).await?;
                sleep(pace).await;
            }
        }
        Ok(())
    };
    tokio::select! {
        done = read_replies => done,
        done = write_replies => done,
        done = pass_commands(from_client, to_server, now().rewrite) => done,
    }
}

async fn pass_commands(
    from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    rewrite: Option<Rewrite>,
) -> io::Result<()> {
    let mut from = BufReader::with_capacity(64 << 10, from);
    let Some(rewrite) = rewrite else {
        return tokio::io::copy_buf(&mut from, &mut to).await.map(drop);
    };
    loop {
        let mut command = Vec::new();
        for _ in 0..read_length(&mut from).await? {
            let mut word = vec![0; read_length(&mut from).await? + 2];
            from.read_exact(&mut word).await?;
            word.truncate(word.len() - 2);
            command.push(word);
        }
        to.write_all(&redis::pack_command(&rewrite(command))).await?;
    }
}

/// Reads a line such as `*3` or `$5`.
async fn read_length(from: &mut BufReader<impl AsyncRead + Unpin>) -> io::Result<usize> {
    let mut line = String::new();
    from.read_line(&mut line).await?;
    line.get(1..).unwrap_or("").trim().parse().map_err(io::Error::other)
}
