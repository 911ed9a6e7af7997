//! Real services that read paths in different ways, to hold the layer's path cleaning against. The
//! fuzzer uses this too.

use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::{Path, Request};
use axum::http::Uri;
use axum::routing::get;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tower::{Layer, ServiceExt};
use tower_http::normalize_path::NormalizePathLayer;
use tower_http::services::ServeDir;
use tower_sliding_window::{Quota, SlidingWindowLayer, key};

const LIMITS: [&str; 12] = [
    "/login",
    "/forms/",
    "/export/pdf",
    "/export/{format}",
    "/users/{id}/pdf",
    "/v{version}/pdf",
    "/files/{*path}",
    "/files/secret/{*path}",
    "/downloads/{*path}",
    "/downloads/secret/a",
    "/t/{tenant}/docs/secret/{*path}",
    "/caf%C3%A9",
];
const FILES: [&str; 6] =
    ["a", "café", "secret/a", "downloads/a", "downloads/index.html", "downloads/secret/a"];

/// A path that reaches each handler and each file.
pub const PATHS: [&str; 13] = [
    "/login",
    "/forms/",
    "/export/pdf",
    "/users/a/pdf",
    "/v1/pdf",
    "/files/a",
    "/files/secret/a",
    "/t/a/docs/secret/a",
    "/a",
    "/café",
    "/downloads/",
    "/downloads/a",
    "/downloads/secret/a",
];
const INSERTS: [&str; 10] = ["/", "/.", "/..", "%2F", "%2f.", "/%2E%2e", "/a/..", "%25", "\\", "%"];

/// One of [`PATHS`], changed as `choices` say: pairs of a place, and what to do there.
pub fn spelling(choices: &[u8]) -> String {
    let (first, edits) = choices.split_first().unwrap_or((&0, &[]));
    let mut pieces: Vec<_> =
        PATHS[usize::from(*first) % PATHS.len()].chars().map(String::from).collect();
    for edit in edits.chunks_exact(2) {
        let at = usize::from(edit[0]) % pieces.len();
        let slash = (at..pieces.len()).find(|&at| pieces[at] == "/").unwrap_or(pieces.len());
        match usize::from(edit[1]) {
            0..32 => pieces[at] = pieces[at].bytes().map(|it| format!("%{it:02x}")).collect(),
            32..64 => pieces[at] = pieces[at].bytes().map(|it| format!("%{it:02X}")).collect(),
            64..72 if at > 0 => drop(pieces.remove(at)),
            insert => pieces.insert(slash, INSERTS[insert % INSERTS.len()].into()),
        }
    }
    pieces.concat()
}

pub struct Services {
    /// Each answers with the usual path of what it has served.
    services: [Router; 3],
    /// axum's own opinion of which limit a path has.
    limit_of: Router,
    limited: Router,
    charged: Arc<Mutex<Vec<String>>>,
    _folder: tempfile::TempDir,
}

fn encoded(segment: &str) -> String {
    const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.');
    utf8_percent_encode(segment, ENCODED).to_string()
}

fn usual_path(path: &str) -> String {
    path.split('/').map(|segment| format!("/{}", encoded(segment))).collect()
}

impl Services {
    pub fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (root, prefix) in [("root", ""), ("docs", "/t/a/docs")] {
            for file in FILES {
                let path = folder.path().join(root).join(file);
                std::fs::create_dir_all(path.parent().unwrap()).unwrap();
                std::fs::write(path, format!("{prefix}{}", usual_path(file))).unwrap();
            }
        }
        let export = async |Path(format): Path<String>| format!("/export/{}", encoded(&format));
        let tab =
            async |Path((_, tab)): Path<(String, String)>| format!("/users/a/{}", encoded(&tab));
        let version = async |Path((_, it)): Path<(String, String)>| format!("/v1/{}", encoded(&it));
        let file = async |Path(path): Path<String>| format!("/files{}", usual_path(&path));
        let handlers = Router::new()
            .route("/login", get("/login"))
            .route("/forms/", get("/forms/"))
            .route("/export/{format}", get(export))
            .route("/users/{id}/{tab}", get(tab))
            .route("/v{version}/{page}", get(version))
            .route("/files/{*path}", get(file));
        let app = (handlers.clone())
            .nest_service("/t/{tenant}/docs", ServeDir::new(folder.path().join("docs")))
            .fallback_service(ServeDir::new(folder.path().join("root")));
        let trimming = NormalizePathLayer::trim_trailing_slash().layer(app.clone());
        let appending = NormalizePathLayer::append_trailing_slash().layer(handlers);
        let services = [
            app,
            Router::new().fallback_service(trimming),
            Router::new().fallback_service(appending),
        ];

        let charged = Arc::<Mutex<Vec<_>>>::default();
        let (names, roomy) =
            (charged.clone(), Quota::new(1 << 40, std::time::Duration::from_nanos(1)));
        let mut layer = SlidingWindowLayer::new(roomy, key::Global)
            .on_decision(move |_, limiter, _| names.lock().unwrap().push(limiter.to_owned()));
        let mut limit_of = Router::new().fallback("default");
        for pattern in LIMITS {
            layer = layer.route(pattern, roomy);
            limit_of = limit_of.route(pattern, get(format!("default {pattern}")));
        }
        let limited = Router::new().fallback("passed").layer(layer);
        Self { services, limit_of, limited, charged, _folder: folder }
    }

    /// Asserts that `path` is charged, once, to the limit of all that it reaches. Returns how many of
    /// the services serve it.
    pub async fn check(&self, path: &str) -> usize {
        // `ServeDir` panics when it redirects with a query that is not ASCII.
        if !path.starts_with('/') || path.contains('?') || path.parse::<Uri>().is_err() {
            return 0;
        }
        let is_passed = served(&self.limited, path).await.is_some();
        let charged = std::mem::take(&mut *self.charged.lock().unwrap());
        // A path that can be read in too many ways is refused, and so reaches nothing.
        if !is_passed {
            assert!(path.len() > 30 && charged.is_empty(), "{path}");
            return 0;
        }
        let mut reached = Vec::new();
        for service in &self.services {
            reached.extend(served(service, path).await);
        }
        for usual in reached.iter().map(String::as_str).chain([path]) {
            let limit = served(&self.limit_of, usual).await.unwrap();
            let times = charged.iter().filter(|name| **name == limit).count();
            assert_eq!(times, 1, "{path} reaches {usual}, and is charged to {charged:?}");
        }
        reached.len()
    }
}

async fn served(service: &Router, path: &str) -> Option<String> {
    let request = Request::get(path).body(Body::empty()).unwrap();
    let response = service.clone().oneshot(request).await.unwrap();
    let body = Some(response).filter(|it| it.status() == 200)?.into_body();
    Some(String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into()).unwrap())
}
