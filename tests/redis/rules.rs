//! Replicas that load their rules at different times share each limit by its name.

use tower_sliding_window::{Rules, SlidingWindowLayer};

use crate::servers::{Server, strict};
use crate::support::statuses;

fn rules(quota: &str) -> Rules {
    let text = format!(
        "limit = [
            {{ name = 'address', key = 'ip', quota = '99/hour' }},
            {{ name = 'login', key = 'ip', quota = '{quota}', routes = '/status/{{code}}', refund = '2xx' }},
        ]"
    );
    toml::from_str(&text).unwrap()
}

#[tokio::test]
async fn each_replica_judges_the_shared_log_by_its_own_rules() {
    let server = Server::start("").await;
    let start = || SlidingWindowLayer::from_rules(&rules("2/hour"), strict(&server.url())).unwrap();
    let (first, second) = (start(), start());
    let attempts = ["/status/200", "/status/401", "/status/401"];
    assert_eq!(statuses(&first, &attempts).await, [200, 401, 401]);

    second.reload(&rules("3/hour")).unwrap();
    assert_eq!(statuses(&first, &["/status/401"]).await, [429]);
    assert_eq!(statuses(&second, &["/status/401"; 2]).await, [401, 429]);
}
