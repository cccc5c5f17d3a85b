//! Chooses the steps that a sequence's trace shows.
//!
//! A step makes a trace span on every stage and for every expert call, so a long answer cannot show
//! them all. The trace shows the 1st, 2nd, 4th, 8th and so on of the prefill, and the same of the decode.

pub struct TraceSampler {
    /// It is empty unless the request is traced.
    traceparent: String,
    prefill_steps: u64,
    decode_steps: u64,
}

impl TraceSampler {
    pub fn new(traceparent: String) -> Self {
        Self { traceparent, prefill_steps: 0, decode_steps: 0 }
    }

    /// Counts a step, and returns the trace's parent if the step is shown.
    pub fn step(&mut self, is_prefill: bool) -> Option<String> {
        let count = if is_prefill { &mut self.prefill_steps } else { &mut self.decode_steps };
        *count += 1;
        (count.is_power_of_two() && !self.traceparent.is_empty()).then(|| self.traceparent.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_prefill_does_not_hide_the_first_tokens() {
        let mut sampler = TraceSampler::new("parent".into());
        let mut shown = |is_prefill, steps| -> Vec<u32> {
            (1..=steps).filter(|_| sampler.step(is_prefill).is_some()).collect()
        };
        assert_eq!(shown(true, 20), [1, 2, 4, 8, 16]);
        assert_eq!(shown(false, 5), [1, 2, 4]);
        assert_eq!(TraceSampler::new(String::new()).step(true), None);
    }
}
