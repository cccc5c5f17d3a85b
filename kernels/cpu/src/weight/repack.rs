//! Repacks rows from the file's format into a panel. Nothing is rounded.

use covey_formats::unpack::{BLOCK, QuantType, WeightBlock};
use half::{bf16, f16};

use super::layout::{Codes, ConstLayout, HEADER_RECORDS, Layout, PerLayout, QUADS, Scales};

/// Some rows as the file stores them, and the panel that they go to.
pub struct Repack<'a> {
    pub rows: &'a [u8],
    pub row_bytes: usize,
    /// The number of rows that the panel has room for. Lanes beyond the last row are left as they
    /// are.
    pub lanes: usize,
    pub panel: &'a mut [u8],
}

impl Repack<'_> {
    pub fn quantized(self, ty: QuantType) {
        Layout::specialise(ty, self);
    }

    /// Writes a float panel, which is the transpose of the rows.
    pub fn transposed<const BYTES: usize>(self) {
        let panel = self.panel.as_chunks_mut::<BYTES>().0;
        for (lane, row) in self.rows.chunks(self.row_bytes).enumerate() {
            for (column, value) in panel.chunks_mut(self.lanes).zip(row.as_chunks().0) {
                column[lane] = *value;
            }
        }
    }
}

impl PerLayout for Repack<'_> {
    fn with<U: ConstLayout>(self) {
        let Self { rows, row_bytes, lanes, panel } = self;
        let layout = const { Layout::of(U::TYPE) };
        let parts = const { U::STORED.block_len() / BLOCK };
        let stored_bytes = U::STORED.block_bytes();
        for stored in 0..row_bytes / stored_bytes {
            for (lane, row) in rows.chunks_exact(row_bytes).enumerate() {
                let mut lane = Lane { panel, lanes, lane };
                for part in 0..parts {
                    let block = U::unpack(&row[stored * stored_bytes..], part);
                    lane.put_codes(layout, stored * parts + part, &block);
                    lane.put_scales(layout, stored * parts + part, &block);
                }
            }
        }
    }
}

/// One row of a panel.
struct Lane<'a> {
    panel: &'a mut [u8],
    lanes: usize,
    lane: usize,
}

impl Lane<'_> {
    #[inline(always)]
    fn put<const BYTES: usize>(&mut self, at: usize, bytes: [u8; BYTES]) {
        self.panel[at * self.lanes + self.lane * BYTES..][..BYTES].copy_from_slice(&bytes);
    }

    #[inline(always)]
    fn put_codes(&mut self, layout: Layout, record: usize, block: &WeightBlock) {
        const EACH_BYTE: u32 = 0x0101_0101;
        let mut codes = block.codes;
        if let Codes::Levels(levels) = layout.codes {
            for code in &mut codes {
                let is_level = |&level: &i8| level.cast_unsigned() ^ 0x80 == *code;
                *code = levels.iter().position(is_level).unwrap_or(0) as u8;
            }
        }
        let quads: [u32; QUADS] = bytemuck::cast(codes);
        let mut planes = quads;
        if !matches!(layout.codes, Codes::Bytes) {
            let low = layout.low_bits();
            let high = layout.high_bits();
            let mask = |bits: usize| ((1 << bits) - 1) * EACH_BYTE;
            planes = [0; QUADS];
            for (index, quad) in quads.into_iter().enumerate() {
                planes[index % low] |= (quad & mask(low)) << (index / low * low);
                let at = index * high;
                planes[low + at / 8] |= (quad >> low & mask(high)) << (at % 8);
            }
        }
        for (index, plane) in planes[..layout.code_bytes() / 4].iter().enumerate() {
            self.put(layout.record_at(record) + 4 * index, plane.to_ne_bytes());
        }
    }

    #[inline(always)]
    fn put_scales(&mut self, layout: Layout, record: usize, block: &WeightBlock) {
        let terms = [(block.scale, block.scale_factors), (block.offset, block.offset_factors)];
        for (term, &(value, factors)) in terms[..layout.terms()].iter().enumerate() {
            if layout.header_bytes() > 0 && record.is_multiple_of(HEADER_RECORDS) {
                self.put(layout.header_at(record) + 2 * term, f16::from_f32(value).to_ne_bytes());
            }
            for (group, &factor) in factors[..layout.scheme.groups].iter().enumerate() {
                let at = layout.record_at(record) + layout.term_at(group, term);
                match layout.scales {
                    Scales::F16 => self.put(at, f16::from_f32(value).to_ne_bytes()),
                    Scales::BF16 => self.put(at, bf16::from_f32(value).to_ne_bytes()),
                    Scales::Factors => self.put(at, factor.to_ne_bytes()),
                    Scales::NibbleFactors => {
                        let both = terms.map(|(_, factors)| factors[group].cast_unsigned());
                        self.put(at, [both[0] | both[1] << 4]);
                    }
                }
            }
        }
    }
}
