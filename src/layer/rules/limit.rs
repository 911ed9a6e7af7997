//! One `limit` of the file: how it is read, and the member that it becomes.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use http::{Method, request};

use super::Plan;
use super::fields::Fields;
use super::key::{self, Extractor, KeyPart};
use super::value::{Flaw, Value};
use crate::layer::hooks::Hook;
use crate::layer::member::Member;
use crate::layer::routes::overlap::{covers, overlaps};
use crate::layer::routes::{Pattern, Table};
use crate::{Limiter, Quota};

const FIELDS: [&str; 9] =
    ["name", "routes", "except", "key", "quota", "plans", "cost", "refund", "dry_run"];
const NO_ROUTES: &str = "it is empty; leave it out to cover every route";
const NAME: &str = r#""login""#;
const ROUTE: &str = r#""POST /login""#;
const QUOTA: &str = r#""100/min""#;
const STATUS: &str = r#""2xx", 404 or "500-504""#;

#[derive(Debug)]
pub(super) struct Limit {
    pub(super) name: String,
    /// Empty if it applies everywhere.
    pub(super) routes: Vec<Arc<Pattern>>,
    except: Option<Table<()>>,
    pub(super) key: Vec<KeyPart>,
    pub(super) quota: Quota,
    pub(super) plans: BTreeMap<Plan, Quota>,
    pub(super) cost: Option<Cost>,
    refund: Vec<RangeInclusive<u16>>,
    dry_run: bool,
}

#[derive(Debug)]
pub(super) enum Cost {
    Flat(u64),
    ByRoute(Table<u64>),
}

/// How error messages refer to a limit.
pub(super) fn location(name: &str) -> String {
    format!("limit {name:?}")
}

impl Limit {
    /// `number` counts the file's limits from 1.
    pub(super) fn read(table: &Value, number: usize) -> Result<Self, Flaw> {
        let name =
            table.entries("").ok().and_then(|it| it.iter().find(|(field, _)| field == "name"));
        let name = name.and_then(|(_, name)| read_name(name).ok());
        let location = name.map_or(format!("limit number {number}"), location);

        let fields = Fields::of(table, location, &FIELDS)?;
        // Taking the last route out must not put the limit on every request.
        let routes = fields.present("routes", |routes| match routes {
            Value::Nothing => Err(NO_ROUTES.into()),
            Value::List(routes) if routes.is_empty() => Err(NO_ROUTES.into()),
            routes => read_routes(routes),
        })?;
        let routes = routes.unwrap_or_default();
        let except = fields.optional("except", |except| read_except(except, &routes))?;
        let scope = (&routes[..], except.as_deref().unwrap_or_default());
        Ok(Self {
            name: fields.required("name", NAME, read_name)?.to_owned(),
            key: fields.required("key", key::EXAMPLE, |value| key::read(value, &routes))?,
            quota: fields.required("quota", QUOTA, read_quota)?,
            plans: fields.optional("plans", read_plans)?.unwrap_or_default(),
            cost: fields.optional("cost", |cost| read_cost(cost, scope))?,
            refund: fields.optional("refund", read_statuses)?.unwrap_or_default(),
            dry_run: fields.optional("dry_run", Value::boolean)?.unwrap_or(false),
            except: except.map(Table::of_patterns),
            routes,
        })
    }

    /// A cost that no quota has room for. That blocks its requests, which is rarely what was meant.
    pub(super) fn cost_that_never_fits(&self) -> Option<u64> {
        let highest = match self.cost.as_ref()? {
            Cost::Flat(cost) => *cost,
            Cost::ByRoute(costs) => costs.values().copied().max()?,
        };
        let mut quotas = self.plans.values().chain([&self.quota]);
        (!quotas.any(|quota| quota.can_fit(highest))).then_some(highest)
    }

    pub(super) fn excepts(&self, method: &Method, path: &str) -> bool {
        self.except.as_ref().is_some_and(|except| !except.find(method, path).is_empty())
    }

    /// The member that a layer built in code would have.
    pub(super) fn member(self: &Arc<Self>, limiter: Limiter, extractor: Extractor) -> Member {
        let mut member = Member::new(limiter, extractor);
        member.routes = self.routes.iter().map(|route| (route.clone(), None)).collect();
        (member.routes_only, member.dry_run) = (!self.routes.is_empty(), self.dry_run);
        member.route_key = self.key.iter().find_map(|part| match part {
            KeyPart::Route(route) => Some(route.clone() as Extractor),
            _ => None,
        });
        if self.except.is_some() {
            member.skip_if = self.hook(|it, request: &request::Parts| {
                it.excepts(&request.method, request.uri.path())
            });
        }
        if !self.plans.is_empty() {
            member.quota_fn = self.hook(|it, request: &request::Parts| {
                it.plans.get(request.extensions.get::<Plan>()?).copied()
            });
        }
        if self.cost.is_some() {
            member.cost_fn = self.hook(Self::cost_of);
        }
        if !self.refund.is_empty() {
            member.refund_if = self.hook(|it, response: &http::response::Parts| {
                it.refund.iter().any(|statuses| statuses.contains(&response.status.as_u16()))
            });
        }
        member
    }

    fn hook<In, Out>(
        self: &Arc<Self>,
        hook: impl Fn(&Self, &In) -> Out + Send + Sync + 'static,
    ) -> Option<Hook<In, Out>> {
        let limit = self.clone();
        Some(Arc::new(move |input| hook(&limit, input)))
    }

    fn cost_of(&self, request: &request::Parts) -> u64 {
        let (method, path) = (&request.method, request.uri.path());
        match &self.cost {
            None => 1,
            Some(Cost::Flat(cost)) => *cost,
            Some(Cost::ByRoute(costs)) => {
                let found = costs.find(method, path);
                let variants = costs.find_slash_variants(request, path, &found);
                let own = found.first().map_or(1, |route| route.value);
                variants.iter().map(|route| route.value).fold(own, u64::max)
            }
        }
    }
}

fn read_name(name: &Value) -> Result<&str, Flaw> {
    Limiter::valid_name(name.text(NAME)?).map_err(|error| error.to_string())
}

fn read_routes(routes: &Value) -> Result<Vec<Arc<Pattern>>, Flaw> {
    routes.texts(ROUTE)?.into_iter().map(read_route).collect()
}

fn read_except(except: &Value, routes: &[Arc<Pattern>]) -> Result<Vec<Arc<Pattern>>, Flaw> {
    let except = read_routes(except)?;
    let everywhere;
    let routes = if routes.is_empty() {
        everywhere = [read_route("/")?, read_route("/{*rest}")?];
        &everywhere
    } else {
        routes
    };
    if routes.iter().all(|route| except.iter().any(|except| covers(except, route))) {
        return Err(
            "it covers all of the limit's `routes`, so the limit could never apply; narrow \
                    it, or remove the limit"
                .into(),
        );
    }
    Ok(except)
}

fn read_route(text: &str) -> Result<Arc<Pattern>, Flaw> {
    if [",/", ", ", ";/", "; ", "|/", "| "].iter().any(|joint| text.contains(joint)) {
        return Err(format!("{text:?} looks like several routes; write them as a list"));
    }
    Pattern::parse(text).map(Arc::new).map_err(|error| error.to_string())
}

fn read_quota(quota: &Value) -> Result<Quota, Flaw> {
    quota.texts(QUOTA)?.join("; ").parse::<Quota>().map_err(|error| error.to_string())
}

fn read_plans(table: &Value) -> Result<BTreeMap<Plan, Quota>, Flaw> {
    let mut plans = BTreeMap::new();
    for (name, quota) in table.entries(r#"{ pro = "1000/min" }"#)? {
        let quota = read_quota(quota).map_err(|flaw| format!("plan {name:?}: {flaw}"))?;
        if plans.insert(Plan::new(name.clone()), quota).is_some() {
            return Err(format!("the plan {name:?} is given twice; keep one"));
        }
    }
    Ok(plans)
}

fn read_cost(
    cost: &Value,
    (routes, except): (&[Arc<Pattern>], &[Arc<Pattern>]),
) -> Result<Cost, Flaw> {
    if let Value::Text(_) = cost {
        return cost.number(Quota::MAX_LIMIT).map(Cost::Flat);
    }
    let mut costs: Vec<(Arc<Pattern>, u64)> = Vec::new();
    for (text, cost) in cost.entries(r#"{ "/export" = 10 }"#)? {
        let route = read_route(text)?;
        if costs.iter().any(|(earlier, _)| earlier.identity() == route.identity()) {
            return Err(format!("the route {text:?} is given twice; keep one"));
        }
        if !routes.is_empty() && !routes.iter().any(|own| overlaps(own, &route)) {
            return Err(format!(
                "the route {text:?} is outside the limit's `routes`, such as `{}`, so this cost \
                 could never apply; write its path in full, or add it there",
                routes[0].as_str(),
            ));
        }
        if let Some(except) = except.iter().find(|except| covers(except, &route)) {
            return Err(format!(
                "the route {text:?} is left out by `{}` in `except`, so this cost could never \
                 apply; remove one of the two",
                except.as_str(),
            ));
        }
        let cost =
            cost.number(Quota::MAX_LIMIT).map_err(|flaw| format!("route {text:?}: {flaw}"))?;
        costs.push((route, cost));
    }
    Ok(Cost::ByRoute(Table::of(costs)))
}

fn read_statuses(statuses: &Value) -> Result<Vec<RangeInclusive<u16>>, Flaw> {
    let read = |word: &str| {
        let text = word.to_lowercase();
        let (first, last) = text.split_once('-').unwrap_or((&text, &text));
        let status = |text: &str, ending| {
            let status = text.trim().replace("xx", ending).parse().ok();
            status.filter(|status| (100..600).contains(status))
        };
        let range =
            status(first, "00").zip(status(last, "99")).filter(|(first, last)| first <= last);
        let range = range.map(|(first, last)| first..=last);
        range.ok_or_else(|| format!("{word:?} is not a status; write one such as {STATUS}"))
    };
    statuses.words(STATUS)?.into_iter().map(read).collect()
}
