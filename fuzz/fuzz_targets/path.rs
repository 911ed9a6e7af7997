//! Whatever a path reaches in axum's router or `ServeDir`, it is charged to that one's limit.
#![no_main]

#[path = "../../tests/support/services.rs"]
mod services;

use std::sync::LazyLock;

use services::{Services, spelling};
use tokio::runtime::{Builder, Runtime};

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().build().unwrap());
static SERVICES: LazyLock<Services> = LazyLock::new(Services::start);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // An input is a path as it stands, or else a recipe for one that is likely to be served.
    let path = match str::from_utf8(input) {
        Ok(path) if path.starts_with('/') => path.to_owned(),
        _ => spelling(&input[..input.len().min(13)]),
    };
    RUNTIME.block_on(SERVICES.check(&path));
});
