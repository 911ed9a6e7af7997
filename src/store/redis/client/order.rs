//! The order of a batch's jobs. No job passes another that is about one of its keys.

use foldhash::{HashMap, HashMapExt};

use super::job::Job;

/// Makes the jobs that can share a step adjacent. Shared steps and prefetches go last, because the
/// script's fast paths stop at the first of them.
pub(super) fn order_for_shared_steps(jobs: Vec<Job>) -> Vec<Job> {
    if jobs.len() < 3 {
        return jobs;
    }
    // A step is identified by the index of its first job.
    let mut latest_steps = HashMap::<&str, usize>::with_capacity(jobs.len());
    let (mut steps, mut goes_last) = (Vec::with_capacity(jobs.len()), vec![false; jobs.len()]);
    for (at, job) in jobs.iter().enumerate() {
        let mut step = at;
        for (key, _) in job.call.requests.iter() {
            let latest = latest_steps.entry(key).or_insert(at);
            if *latest < at && jobs[*latest].call.shares_step_with(&job.call) {
                step = *latest;
            }
            goes_last[*latest] = false;
            *latest = step;
        }
        goes_last[step] = step < at || job.call.takes_ahead();
        steps.push(step);
    }
    let places = steps.into_iter().map(|step| (goes_last[step], step));
    if places.clone().is_sorted() {
        return jobs;
    }
    let mut placed: Vec<_> = places.zip(jobs).collect();
    placed.sort_by_key(|(place, _)| *place);
    placed.into_iter().map(|(_, job)| job).collect()
}
