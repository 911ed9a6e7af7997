//! Limits from a file, reloaded whenever it is saved.
//!
//! `rules [ADDRESS] [FILE]` serves, and `rules --check FILE` only reads. The file is TOML, YAML or JSON.

use std::error::Error;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Router, middleware};
use notify::{RecursiveMode, Watcher};
use tower_sliding_window::{MemoryStore, Plan, Rules, SlidingWindowLayer, key};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[derive(Clone)]
struct Account(u64);

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt::init();
    let mut arguments = std::env::args().skip(1);
    let address = arguments.next().unwrap_or("127.0.0.1:3000".into());
    let file = arguments.next().unwrap_or("examples/limits.toml".into());
    if address != "--check" && address.parse::<SocketAddr>().is_err() {
        eprintln!("Usage: rules [127.0.0.1:3000 | --check] [FILE]");
        return ExitCode::FAILURE;
    }
    if let Err(error) = run(&address, Path::new(&file)).await {
        eprintln!("Cannot run with {file}: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

async fn run(address: &str, file: &Path) -> Result<()> {
    let bytes = std::fs::read(file)?;
    let account = key::from_fn(|request| request.extensions.get().map(|&Account(id)| id));
    let rules = parse(file, &bytes)?.with_key("account", account);
    let limits = SlidingWindowLayer::from_rules(&rules, MemoryStore::new())?;
    if address == "--check" {
        println!("{rules:#?}");
        return Ok(());
    }
    let listener = tokio::net::TcpListener::bind(address).await?;
    let _watcher = watch(file, bytes, limits.clone())?;
    report(&rules);

    let app = Router::new()
        .route("/health", get("Fine.\n"))
        .route("/login", post(log_in))
        .fallback("Hello!\n")
        .layer(limits)
        .layer(middleware::map_request(authenticate));
    let url = format!("http://{}", listener.local_addr()?);
    println!("Edit {}, and try: curl -i -H 'x-api-key: pro-key' {url}/v1/export", file.display());
    println!("Run this six times for a ban: curl -i -d wrong {url}/login");
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}

fn parse(file: &Path, bytes: &[u8]) -> Result<Rules> {
    let (text, _, _) = encoding_rs::UTF_8.decode(bytes);
    Ok(match &*file.extension().unwrap_or_default().to_string_lossy().to_lowercase() {
        "json" => serde_json::from_str(&text)?,
        "yaml" | "yml" => serde_saphyr::from_str(&text)?,
        _ => toml::from_str(&text)?,
    })
}

fn report(rules: &Rules) {
    println!("Loaded {} limits: {}", rules.names().len(), Vec::from_iter(rules.names()).join(", "));
}

/// Reloads until the result is dropped.
fn watch(file: &Path, loaded: Vec<u8>, limits: SlidingWindowLayer) -> Result<impl Watcher + use<>> {
    let file: PathBuf = std::path::absolute(file)?;
    let (changed, changes) = std::sync::mpsc::channel();
    let mut watcher = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
        if event.is_ok_and(|event| !event.kind.is_access()) {
            let _ = changed.send(());
        }
    })?;
    // Editors and Kubernetes replace a file instead of writing to it, so watch its folder. If it is a
    // link, watch its target's too.
    for file in [&file, &file.canonicalize()?] {
        watcher.watch(file.parent().unwrap_or(file), RecursiveMode::NonRecursive)?;
    }

    std::thread::spawn(move || {
        let mut last_read = Ok(loaded);
        while changes.recv().is_ok() {
            // A save takes several steps.
            std::thread::sleep(Duration::from_millis(200));
            changes.try_iter().for_each(drop);
            let read = std::fs::read(&file).map_err(|error| error.to_string());
            if std::mem::replace(&mut last_read, read.clone()) == read {
                continue;
            }
            let reload = || -> Result<Rules> {
                let rules = parse(&file, &read?)?;
                limits.reload(&rules)?;
                Ok(rules)
            };
            match reload() {
                Ok(rules) => report(&rules),
                Err(error) => println!("Rejected, so the limits stay as they were: {error}"),
            }
        }
    });
    Ok(watcher)
}

/// An unknown API key gives no account, so a limit that needs one answers 400.
async fn authenticate(mut request: Request) -> Request {
    let (id, plan) = match request.headers().get("x-api-key").map(|key| key.as_bytes()) {
        Some(b"free-key") => (1, "free"),
        Some(b"pro-key") => (2, "pro"),
        _ => return request,
    };
    request.extensions_mut().insert(Account(id));
    request.extensions_mut().insert(Plan::new(plan));
    request
}

async fn log_in(password: String) -> StatusCode {
    if password == "right" { StatusCode::OK } else { StatusCode::UNAUTHORIZED }
}
