//! SplitMix64, so that a seed gives the same sequence on every platform and with every version of a crate.

pub struct Rng(pub u64);

impl Rng {
    fn next_u64(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// Draws from `0..end`.
    pub fn draw_index(&mut self, end: usize) -> usize {
        (self.next_u64() % end as u64) as usize
    }

    /// Draws from `min..=max`.
    pub fn draw_range(&mut self, min: u64, max: u64) -> u64 {
        min + self.next_u64() % (max - min + 1)
    }

    /// Returns `true` with a probability of `per_mille` / 1000.
    pub fn draw_bool(&mut self, per_mille: u64) -> bool {
        self.next_u64() % 1000 < per_mille
    }

    pub fn choose_from<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.draw_index(choices.len())].clone()
    }
}
