//! gRPC's health service, with five checks in any ten seconds for each client.

use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tower_sliding_window::{Quota, SlidingWindowLayer, key};

#[tokio::main]
async fn main() -> Result<(), tower::BoxError> {
    tracing_subscriber::fmt::init();
    let limits = SlidingWindowLayer::new(Quota::per_minute(100), key::ClientIp::new())
        .route("/grpc.health.v1.Health/Check", "5/10s".parse::<Quota>()?);
    let (_reporter, health) = tonic_health::server::health_reporter();

    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:50051".into());
    let incoming = TcpIncoming::bind(address.parse()?)?;
    println!("Run this six times: grpc_health_probe -addr {}", incoming.local_addr()?);
    Server::builder().layer(limits).add_service(health).serve_with_incoming(incoming).await?;
    Ok(())
}
