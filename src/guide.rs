// The manual. build.rs has rewritten each page's links for rustdoc, and its snippets are doctests.
#![doc = include_str!(concat!(env!("OUT_DIR"), "/README.md"))]

macro_rules! pages {
    ($($module:ident: $file:literal $(needs $feature:literal)?,)+) => {$(
        // A page is always shown, but its snippets run only with the feature that they need.
        #[cfg_attr(
            any(not(doctest), all($(feature = $feature)?)),
            doc = include_str!(concat!(env!("OUT_DIR"), "/", $file)),
        )]
        pub mod $module {}
    )+};
}

pages! {
    api: "api.md",
    changelog: "CHANGELOG.md",
    comparison: "comparison.md",
    deploys: "deploys.md" needs "redis",
    design: "design.md",
    groups: "groups.md",
    guarantee: "guarantee.md",
    keys: "keys.md",
    llm: "llm.md",
    logins: "logins.md",
    memory: "memory.md",
    monitoring: "monitoring.md",
    outgoing: "outgoing.md",
    performance: "performance.md",
    plans: "plans.md",
    quotas: "quotas.md",
    redis: "redis.md" needs "redis",
    redis_format: "redis-format.md",
    responses: "responses.md",
    rules: "rules.md" needs "serde",
    testing: "testing.md",
}
