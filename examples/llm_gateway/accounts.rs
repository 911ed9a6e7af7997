//! Who is calling, and on which plan.

use std::time::Duration;

use axum::extract::Request;
use http::StatusCode;
use http::header::AUTHORIZATION;
use tower_sliding_window::Quota;

#[derive(Clone, Copy)]
pub struct Plan {
    pub requests: Quota,
    pub tokens: Quota,
}

pub const FREE: Plan = Plan { requests: Quota::per_minute(60), tokens: Quota::per_minute(10_000) };
const PRO: Plan = Plan { requests: Quota::per_minute(600), tokens: Quota::per_minute(40_000) };

#[derive(Clone, Copy)]
pub struct Account {
    pub key: &'static str,
    pub org: &'static str,
    pub plan: Plan,
}

/// Stands in for a query to a database.
async fn look_up(key: &str) -> Option<Account> {
    const ACCOUNTS: [Account; 3] = [
        Account { key: "free-1", org: "org-1", plan: FREE },
        Account { key: "free-2", org: "org-1", plan: FREE },
        Account { key: "pro-1", org: "org-2", plan: PRO },
    ];
    tokio::time::sleep(Duration::from_millis(1)).await;
    ACCOUNTS.into_iter().find(|account| account.key == key)
}

pub async fn authenticate(mut request: Request) -> Result<Request, StatusCode> {
    let header = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let (scheme, key) = header.and_then(|it| it.split_once(' ')).unwrap_or_default();
    let account = look_up(key.trim()).await.filter(|_| scheme.eq_ignore_ascii_case("bearer"));
    request.extensions_mut().insert(account.ok_or(StatusCode::UNAUTHORIZED)?);
    Ok(request)
}
