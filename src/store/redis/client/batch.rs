//! Turns jobs into runs of the script, and their replies into an outcome for each job.

use futures_util::future::BoxFuture;
use redis::cluster_routing::Slot;
use redis::{Pipeline, RedisError, RedisResult, ServerError, Value};

use super::connection::Connection;
use super::failure::{self, unavailable};
use super::job::{Job, Routing};
use super::order::order_for_shared_steps;
use crate::store::redis::script::{self, Answers, Call, EvictionPolicy, Form, Kind, Request};
use crate::store::redis::settings::Settings;
use crate::store::redis::url::Address;
use crate::{Error, Quota};

pub(super) type Replies = RedisResult<Vec<Value>>;
pub(super) type RoundTrip = BoxFuture<'static, Replies>;

/// Which calls may share a run of the script.
#[derive(Clone, Copy)]
pub(super) enum Grouping {
    All,
    BySlot,
    /// A proxy may send a script to the server of its first key, whatever its other keys are.
    Never,
}

impl Grouping {
    /// Whether all the keys of `call` can be in one run.
    pub(super) fn allows(self, call: &Call) -> bool {
        call.other_keys().all(|key| match self {
            Self::All => true,
            Self::BySlot => Slot::for_key(key) == Slot::for_key(call.key()),
            Self::Never => false,
        })
    }
}

#[derive(Clone)]
pub(super) enum Outcome {
    Answered(Answers),
    /// It has failed for this key alone, and another try would too.
    KeyFailed(Error),
    /// The call may or may not have run.
    Lost(Error),
    /// The call did not run, so it is safe to send again. That also holds for all the variants
    /// below.
    Rejected(Error),
    /// The script reached its work limit before this call.
    Deferred,
    UnknownScript,
    CrossSlot,
    Redirected(Option<Address>, Routing),
}

/// The jobs of one round trip, grouped by the run of the script that they share. No run is empty.
pub(super) struct Batch {
    runs: Vec<Vec<Job>>,
}

impl Batch {
    pub(super) fn new(jobs: Vec<Job>, grouping: Grouping) -> Self {
        let jobs = order_for_shared_steps(jobs);
        if matches!(grouping, Grouping::All) {
            return Self { runs: vec![jobs] };
        }
        let (mut slots, mut runs) = (Vec::new(), Vec::<Vec<Job>>::new());
        let mut last_run = None::<usize>;
        for job in jobs {
            let is_alike =
                |last: &Job| last.routing == job.routing && last.call.shares_step_with(&job.call);
            if let Some(run) = last_run.map(|at| &mut runs[at])
                && run.last().is_some_and(is_alike)
            {
                run.push(job);
                continue;
            }
            let may_share = matches!(grouping, Grouping::BySlot) && job.routing == Routing::Batched;
            let slot = may_share.then(|| Slot::for_key(job.call.key()));
            let at = slots.iter().position(|shared| may_share && *shared == slot);
            let at = *last_run.insert(at.unwrap_or(runs.len()));
            if at == runs.len() {
                slots.push(slot);
                runs.push(Vec::new());
            }
            runs[at].push(job);
        }
        Self { runs }
    }

    pub(super) fn jobs(&mut self) -> impl Iterator<Item = &mut Job> {
        self.runs.iter_mut().flatten()
    }

    fn asks_for_policy(&self) -> bool {
        self.runs.iter().flatten().any(|job| job.call.kind() == Kind::EvictionPolicy)
    }

    pub(super) fn send(&self, settings: &Settings, connection: &Connection) -> RoundTrip {
        let mut pipeline = Pipeline::new();
        for run in &self.runs {
            if run[0].routing == Routing::Asking {
                pipeline.cmd("ASKING");
            }
            let needs_source = run.iter().any(|job| job.form == Form::Source);
            pipeline.add_command(script::command(
                settings,
                if needs_source { Form::Source } else { Form::Hash },
                &calls(run),
            ));
        }
        // Some servers allow `INFO` only outside scripts, and behind a proxy only a script gets to it.
        if self.asks_for_policy() {
            pipeline.cmd("INFO").arg("memory");
        }
        let mut redis = connection.redis.clone();
        // The first poll is what sends the batch, so Tokio's cooperative budget must not skip it.
        Box::pin(tokio::task::unconstrained(async move {
            redis.send_packed_commands(&pipeline, 0, pipeline.len()).await
        }))
    }

    pub(super) fn read(
        self,
        replies: Replies,
        address: &Address,
        mut deliver: impl FnMut(Job, Outcome),
    ) {
        let mut replies = match replies {
            Ok(replies) => replies.into_iter(),
            Err(error) => {
                let lost = Outcome::Lost(failure::of_connection(address, &error));
                return self.runs.into_iter().flatten().for_each(|job| deliver(job, lost.clone()));
            }
        };
        let info = self.asks_for_policy().then(|| replies.next_back()).flatten();
        let policy = info.map(EvictionPolicy::from_info);
        for run in self.runs {
            let asking = (run[0].routing == Routing::Asking).then(|| replies.next()).flatten();
            let reply = replies.next().unwrap_or(Value::Nil);
            if let Some(answers) = script::read_reply(&reply, &calls(&run)) {
                for (job, mut answer) in run.into_iter().zip(answers) {
                    if let (Some(policy), Ok([answer])) = (&policy, answer.as_deref_mut()) {
                        answer.fill_in_policy(policy);
                    }
                    deliver(job, outcome_for_key(address, answer));
                }
                continue;
            }
            let outcome = match (asking, outcome_for_run(address, reply)) {
                // Without `ASKING`, the two nodes would send the call to and fro.
                (Some(Value::ServerError(error)), Outcome::Redirected(..)) => {
                    Outcome::KeyFailed(failure::of_asking(address, &error))
                }
                (_, outcome) => outcome,
            };
            run.into_iter().for_each(|job| deliver(job, outcome.clone()));
        }
    }
}

fn calls(run: &[Job]) -> Vec<&Call> {
    run.iter().map(|job| &*job.call).collect()
}

/// Runs the script for `key` in a way that charges nothing, but that Redis turns away whenever it
/// would turn a check away.
pub(super) async fn probe(
    settings: &Settings,
    connection: &mut Connection,
    key: &str,
) -> Result<(), Error> {
    let call = Call::new(key.to_owned(), Request::usage(&Quota::per_second(1)));
    let run = script::command(settings, Form::Source, &[&call]);
    // Send a text-only command first. If scripting is unknown, the error quotes the arguments, and
    // binary ones would make it unparseable.
    let mut text_only = redis::cmd("EVALSHA");
    text_only.arg("0".repeat(40)).arg(1).arg(key);
    for reply in connection.ask_all(&[text_only, run]).await {
        let reply = reply?;
        if !matches!(reply, Value::Array(_) | Value::BulkString(_))
            && let Outcome::Rejected(error) | Outcome::Lost(error) =
                outcome_for_run(&connection.address, reply)
        {
            return Err(error);
        }
    }
    Ok(())
}

fn outcome_for_key(address: &Address, answer: Result<Answers, ServerError>) -> Outcome {
    match answer {
        Ok(answer) => Outcome::Answered(answer),
        Err(error) if error.code() == "DEFERRED" => Outcome::Deferred,
        Err(error) if failure::has_moved(&error) => Outcome::Redirected(None, Routing::Alone),
        Err(error) => Outcome::KeyFailed(failure::of_key(address, &error)),
    }
}

pub(super) fn outcome_for_run(address: &Address, value: Value) -> Outcome {
    let Value::ServerError(error) = value else { return unexpected_reply(address) };
    let elsewhere = || {
        let error = RedisError::from(error.clone());
        let (host, port) = error.redirect_node()?.0.rsplit_once(':')?;
        Some(address.cluster_peer(host, port.parse().ok()?))
    };
    match error.code() {
        "NOSCRIPT" => Outcome::UnknownScript,
        "CROSSSLOT" => Outcome::CrossSlot,
        "MOVED" => Outcome::Redirected(elsewhere(), Routing::Batched),
        "ASK" => Outcome::Redirected(elsewhere(), Routing::Asking),
        "TRYAGAIN" => Outcome::Redirected(None, Routing::Alone),
        _ if failure::did_not_run(&error) => {
            Outcome::Rejected(failure::of_command(address, &error))
        }
        _ => Outcome::Lost(failure::of_command(address, &error)),
    }
}

fn unexpected_reply(address: &Address) -> Outcome {
    Outcome::Lost(unavailable(address, "its reply is not the script's"))
}
