//! The most admissions in any one window, when a client asks every 10 ms. Writes docs/accuracy.svg.

use std::num::NonZeroU32;
use std::time::Duration;

use benches::{Clock, admits, limiter, table};
use governor::clock::FakeRelativeClock;
use governor::{Quota, RateLimiter};
use plotters::prelude::*;

const LIMIT: u32 = 100;
const WINDOW_MS: u64 = 60_000;
const STEP_MS: u64 = 10;

/// Answers a request at a time in milliseconds.
type Algorithm = Box<dyn FnMut(u64) -> bool>;

fn ours(quota: &str) -> Algorithm {
    let clock = Clock::default();
    let limiter = limiter(quota, clock.store());
    Box::new(move |now| {
        clock.advance(Duration::from_millis(now) - clock.now());
        admits(&limiter, 0)
    })
}

fn gcra() -> Algorithm {
    let (clock, mut last) = (FakeRelativeClock::default(), 0);
    let quota = Quota::per_minute(NonZeroU32::new(LIMIT).unwrap());
    let limiter = RateLimiter::direct_with_clock(quota, clock.clone());
    Box::new(move |now| {
        clock.advance(Duration::from_millis(now - std::mem::replace(&mut last, now)));
        limiter.check().is_ok()
    })
}

/// Counts per calendar window. If `weighted`, the previous count is added in proportion to how
/// much of that window a sliding one would still cover.
fn buckets(weighted: bool) -> Algorithm {
    let mut counts = [0.0; 8];
    Box::new(move |now| {
        let index = (now / WINDOW_MS) as usize + 1;
        let overlap =
            if weighted { 1.0 - (now % WINDOW_MS) as f64 / WINDOW_MS as f64 } else { 0.0 };
        let fits = counts[index] + counts[index - 1] * overlap + 1.0 <= LIMIT.into();
        counts[index] += f64::from(fits);
        fits
    })
}

fn most_in_any_window(mut admits: Algorithm, start_ms: u64) -> usize {
    let requests = (start_ms..start_ms + 4 * WINDOW_MS).step_by(STEP_MS as usize);
    let times: Vec<_> = requests.filter(|&now| admits(now)).collect();
    let from =
        |first: usize| times[first..].partition_point(|&time| time < times[first] + WINDOW_MS);
    (0..times.len()).map(from).max().unwrap()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    type Row = (&'static str, fn() -> Algorithm, RGBColor);
    let rows: [Row; 5] = [
        ("GCRA (governor)", gcra, RGBColor(213, 94, 0)),
        ("fixed window", || buckets(false), RGBColor(204, 121, 167)),
        ("two-bucket weighted counter", || buckets(true), RGBColor(230, 159, 0)),
        ("this crate, 1 s resolution", || ours("100/min @ 1s"), RGBColor(86, 180, 233)),
        ("this crate", || ours("100/min"), RGBColor(0, 90, 160)),
    ];
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/accuracy.svg");
    let area = SVGBackend::new(path, (760, 440)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption("A greedy client against 100 a minute", ("sans-serif", 22))
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(56)
        .build_cartesian_2d(0..59_u64, 0..220_usize)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 15))
        .x_desc("Second of the minute at which the client starts")
        .y_desc("Most admissions in any 60 s")
        .draw()?;

    table(&["Algorithm", "Most admissions in any 60 s"]);
    for (index, (name, make, color)) in rows.into_iter().enumerate() {
        let points: Vec<_> =
            (0..60).map(|at| (at, most_in_any_window(make(), at * 1_000))).collect();
        println!("| {name} | {} |", points.iter().map(|point| point.1).max().unwrap());
        // Lines that coincide stay visible, because each pair is drawn wide and then narrow.
        let style = color.stroke_width(if index % 3 == 0 { 7 } else { 3 });
        chart
            .draw_series(LineSeries::new(points, style))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::LowerRight)
        .label_font(("sans-serif", 15))
        .background_style(WHITE)
        .draw()?;
    Ok(area.present()?)
}
