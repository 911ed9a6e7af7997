//! Sends a batch of calls in one round trip.

use std::sync::Arc;

use redis::cluster_routing::Slot;
use redis::{ErrorKind, Pipeline, RedisError, ServerErrorKind, Value};

use super::connection::{Connection, classify, unavailable};
use super::queue::{Call, Manner, Outcome};
use crate::Error;
use crate::store::redis::Settings;
use crate::store::redis::script::{self, Answer, Form};
use crate::store::redis::url::Address;

/// One outcome for each call, in their order.
pub(super) async fn send(
    settings: &Settings,
    connection: &mut Connection,
    calls: &[&Arc<Call>],
) -> Result<Vec<Outcome>, Error> {
    let mut outcomes = vec![None; calls.len()];
    let mut runs = group(calls, connection.is_cluster);
    for form in [Form::Hash, Form::Source] {
        if runs.is_empty() {
            break;
        }
        let replies = round_trip(settings, connection, form, calls, &runs).await?;
        let mut unknown_script = Vec::new();
        for (run, reply) in runs.into_iter().zip(replies) {
            match reply {
                Value::Array(values) => {
                    for (index, value) in run.into_iter().zip(values) {
                        outcomes[index] = Some(outcome(&connection.address, value));
                    }
                }
                Value::ServerError(error) if error.kind() == Some(ServerErrorKind::NoScript) => {
                    unknown_script.push(run);
                }
                other => {
                    let shared = outcome(&connection.address, other);
                    run.into_iter().for_each(|index| outcomes[index] = Some(shared.clone()));
                }
            }
        }
        runs = unknown_script;
    }
    let unanswered = || Outcome::Failed(unavailable(&connection.address, "its reply fell short"));
    Ok(outcomes.into_iter().map(|outcome| outcome.unwrap_or_else(unanswered)).collect())
}

/// The positions of the calls in each run of the script. On a cluster, a run stays in one slot.
fn group(calls: &[&Arc<Call>], is_cluster: bool) -> Vec<Vec<usize>> {
    let positions = 0..calls.len();
    if !is_cluster {
        return vec![positions.collect()];
    }
    let mut runs: Vec<(Option<Slot>, Vec<usize>)> = Vec::new();
    for (position, call) in positions.zip(calls) {
        let slot = (call.manner == Manner::Batched).then(|| Slot::for_key(&call.key));
        match runs.iter_mut().find(|(shared, _)| slot.is_some() && *shared == slot) {
            Some((_, run)) => run.push(position),
            None => runs.push((slot, vec![position])),
        }
    }
    runs.into_iter().map(|(_, run)| run).collect()
}

/// One reply for each run.
async fn round_trip(
    settings: &Settings,
    connection: &mut Connection,
    form: Form,
    calls: &[&Arc<Call>],
    runs: &[Vec<usize>],
) -> Result<impl Iterator<Item = Value> + use<>, Error> {
    let mut pipeline = Pipeline::new();
    let mut is_run = Vec::new();
    for run in runs {
        if calls[run[0]].manner == Manner::Asking {
            pipeline.cmd("ASKING");
            is_run.push(false);
        }
        let calls = run.iter().map(|&index| (calls[index].key.as_str(), &calls[index].request));
        pipeline.add_command(script::command(settings, form, calls));
        is_run.push(true);
    }
    let replies = connection.redis.send_packed_commands(&pipeline, 0, is_run.len());
    let replies = match tokio::time::timeout(settings.timeout, replies).await {
        Ok(replies) => replies.map_err(|error| classify(&connection.address, &error))?,
        Err(_) => return Err(unavailable(&connection.address, "it did not answer in time")),
    };
    Ok(replies.into_iter().zip(is_run).filter_map(|(reply, is_run)| is_run.then_some(reply)))
}

fn outcome(address: &Address, value: Value) -> Outcome {
    let error = match value {
        Value::BulkString(bytes) => return Outcome::Answered(Answer(bytes)),
        Value::ServerError(error) => RedisError::from(error),
        _ => return Outcome::Failed(unavailable(address, "its reply is not the script's")),
    };
    let elsewhere = error.redirect_node().and_then(|(node, _slot)| {
        let (host, port) = node.rsplit_once(':')?;
        Some(address.neighbor(host, port.parse().ok()?))
    });
    match error.kind() {
        ErrorKind::Server(ServerErrorKind::Moved) => {
            Outcome::Redirected(elsewhere, Manner::Batched)
        }
        ErrorKind::Server(ServerErrorKind::Ask) => Outcome::Redirected(elsewhere, Manner::Asking),
        ErrorKind::Server(ServerErrorKind::TryAgain) => Outcome::Redirected(None, Manner::Alone),
        _ => Outcome::Failed(classify(address, &error)),
    }
}
