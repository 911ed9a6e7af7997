//! A count-min sketch: counters that keys share, from which no key's count comes out too low.

/// Each key has a counter for each of these odd multipliers, and the lowest of them is its count.
const MIXERS: [u64; 3] = [0x9e37_79b9_7f4a_7c15, 0xc2b2_ae3d_27d4_eb4f, 0xd6e8_feb8_6659_fd93];

pub(super) struct Sketch {
    counters: Box<[Counter]>,
}

impl Sketch {
    pub(super) fn new(bytes: usize) -> Self {
        Self { counters: vec![0; Self::len_for(bytes)].into() }
    }

    fn len_for(bytes: usize) -> usize {
        (bytes / size_of::<Counter>()).max(1)
    }

    pub(super) fn heap_bytes(&self) -> usize {
        size_of_val(&*self.counters)
    }

    pub(super) fn clear(&mut self) {
        self.counters.fill(0);
    }

    fn places(&self, hash: u64) -> [usize; MIXERS.len()] {
        let len = self.counters.len() as u128;
        MIXERS.map(|mixer| ((u128::from(hash.wrapping_mul(mixer)) * len) >> 64) as usize)
    }

    pub(super) fn count(&self, hash: u64) -> u64 {
        decode(self.places(hash).map(|at| self.counters[at]).into_iter().min().unwrap_or(0))
    }

    /// Raises only the counters that would be too low ("conservative update").
    pub(super) fn add(&mut self, hash: u64, units: u64) {
        let raised = encode(self.count(hash).saturating_add(units));
        for at in self.places(hash) {
            self.counters[at] = self.counters[at].max(raised);
        }
    }

    /// Each new counter takes the highest of the old ones that it covers, so no count gets lower.
    pub(super) fn shrink_to(&mut self, bytes: usize) {
        let (old, new) = (self.counters.len() as u64, Self::len_for(bytes) as u64);
        if new < old {
            let covered =
                |at: u64| (at * old / new) as usize..((at + 1) * old).div_ceil(new) as usize;
            let highest = |at| self.counters[covered(at)].iter().copied().max().unwrap_or(0);
            self.counters = (0..new).map(highest).collect();
        }
    }
}

/// A small float that keeps the order of counts: exact up to 2,048, then rounded up by 0.1% at most.
type Counter = u16;

const FRACTION_BITS: u32 = 10;

fn encode(count: u64) -> Counter {
    let shift = (u64::BITS - count.leading_zeros()).saturating_sub(FRACTION_BITS + 1);
    (shift << FRACTION_BITS) as Counter + count.div_ceil(1 << shift) as Counter
}

fn decode(counter: Counter) -> u64 {
    let shift = (counter >> FRACTION_BITS).saturating_sub(1);
    u64::from(counter - (shift << FRACTION_BITS)).saturating_mul(1 << shift)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_rounds_up_by_a_thousandth_at_most_and_keeps_order() {
        let mut rng = fastrand::Rng::with_seed(1);
        let random = std::iter::repeat_with(|| rng.u64(..) >> rng.u32(..64)).take(100_000);
        for count in (0..5_000).chain(random).chain([u64::MAX]) {
            let excess = decode(encode(count)).checked_sub(count).expect("rounded down");
            assert!(excess <= if count <= 2_048 { 0 } else { count / 1_000 }, "{count}");
            assert!(encode(count) <= encode(count.saturating_add(1)));
        }
    }
}
