//! The file as a whole, and what can be wrong between its limits.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};
use http::Method;

use super::client_ip;
use super::fields::{Fields, in_field};
use super::limit::{Limit, location};
use super::value::{Flaw, Value};
use crate::Limiter;
use crate::key::ClientIp;
use crate::layer::routes::{Route, Table};

const MAX_LIMITS: usize = 10_000;
const MAX_ROUTES: usize = 100_000;

#[derive(Clone)]
pub(super) struct File {
    pub(super) client_ip: Arc<ClientIp>,
    pub(super) limits: Vec<Arc<Limit>>,
}

impl File {
    pub(super) fn read(file: &Value) -> Result<Self, Flaw> {
        // A file that is caught while it is being saved is empty, and must not lift every limit.
        const NO_LIMITS: &str =
            "the rules have no `limit`; add one, or an empty list to limit nothing";
        if let Value::Nothing = file {
            return Err(NO_LIMITS.into());
        }
        let fields = Fields::of(file, "the rules".into(), &["limit", "client_ip"])?;
        let tables = match fields.optional("limit", Ok)?.ok_or(NO_LIMITS)? {
            Value::List(tables) => tables,
            one => std::slice::from_ref(one),
        };
        if tables.len() > MAX_LIMITS {
            return Err(format!(
                "the rules have {} limits, and can have {MAX_LIMITS}",
                tables.len()
            ));
        }
        let limits = tables.iter().zip(1..).map(|(table, at)| Limit::read(table, at).map(Arc::new));
        let limits = limits.collect::<Result<Vec<_>, _>>()?;
        check_names(&limits)?;
        check_overlap(&limits)?;
        let client_ip = fields.optional("client_ip", Ok)?.map(client_ip::read).transpose()?;
        Ok(Self { client_ip: Arc::new(client_ip.unwrap_or_default()), limits })
    }
}

/// Headers cannot tell apart names that differ only by case.
fn check_names(limits: &[Arc<Limit>]) -> Result<(), Flaw> {
    let mut numbers = HashMap::with_capacity(limits.len());
    for (limit, number) in limits.iter().zip(1..) {
        if let Some(earlier) = numbers.insert(limit.name.to_lowercase(), number) {
            let flaw = format!(
                "it is repeated, in limits number {earlier} and {number}; give each a name of its own"
            );
            return Err(in_field(&location(&limit.name), "name", &flaw));
        }
    }
    Ok(())
}

/// Tries a request for each route, because one with too many limits would get a 500.
fn check_overlap(limits: &[Arc<Limit>]) -> Result<(), Flaw> {
    let routes = limits.iter().enumerate().flat_map(|(owner, limit)| {
        limit.routes.iter().map(move |pattern| Route { owner, pattern: pattern.clone(), value: () })
    });
    let count = routes.clone().count();
    if count > MAX_ROUTES {
        return Err(format!("the limits have {count} `routes` in all, and can have {MAX_ROUTES}"));
    }
    let table: Table<()> = routes.clone().collect();
    let everywhere: Vec<_> = limits.iter().filter(|limit| limit.routes.is_empty()).collect();
    let examples = routes.map(|route| route.pattern.example());
    for (method, path) in [(Method::GET, "/~".to_owned())].into_iter().chain(examples) {
        let found = table.find(&method, &path);
        let all = everywhere.iter().copied().chain(found.iter().map(|route| &limits[route.owner]));
        let most = Limiter::MAX_GROUP;
        if let Some(limit) = all.filter(|limit| !limit.excepts(&method, &path)).nth(most) {
            let flaw = format!(
                "it shares requests with {most} other limits, and a request can have {most} in all; \
                 merge some, or give them different routes"
            );
            return Err(in_field(&location(&limit.name), "routes", &flaw));
        }
    }
    Ok(())
}
