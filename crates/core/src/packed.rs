//! Compact storage for what each device keeps between updates.
//!
//! Arithmetic is in double precision, and stored values are rounded to single. They are rounded when packed and not
//! when saved, so a restored device continues bit for bit.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::numeric::Matrix;

/// Single-precision numbers, stored only where they differ from a base. Clones share their memory.
///
/// Each run of 32 numbers is stored as a bit mask of those that differ, followed by their values.
#[derive(Clone, Default)]
pub struct PackedFloats(Arc<[u8]>);

const RUN: usize = u32::BITS as usize;

impl PackedFloats {
    /// Leaves out the zeros.
    pub fn new(values: &[f64]) -> Self {
        Self::of_runs(values, std::iter::repeat(&[0.0; RUN][..]))
    }

    pub fn changes(values: &[f64], base: &[f64]) -> Self {
        Self::of_runs(values, base.chunks(RUN))
    }

    fn of_runs<'a>(values: &[f64], bases: impl Iterator<Item = &'a [f64]>) -> Self {
        let mut words = Vec::with_capacity(values.len() + values.len().div_ceil(RUN));
        for (run, base) in values.chunks(RUN).zip(bases) {
            let mut kept = [[0; 4]; RUN];
            let mut count = 0;
            let mut mask = 0u32;
            // Every value is written, and overwritten unless it differs: a branch would often be mispredicted.
            for (at, (&value, &base)) in run.iter().zip(base).enumerate() {
                let differs = value as f32 != base as f32;
                kept[count % RUN] = (value as f32).clamp(f32::MIN, f32::MAX).to_le_bytes();
                (count, mask) = (count + usize::from(differs), mask | u32::from(differs) << at);
            }
            words.push(mask.to_le_bytes());
            words.extend_from_slice(&kept[..count]);
        }
        Self(words.as_flattened().into())
    }

    pub fn unpack(&self, length: usize) -> Vec<f64> {
        self.over(vec![0.0; length])
    }

    /// Applies the stored changes to their base.
    pub fn over(&self, mut base: Vec<f64>) -> Vec<f64> {
        let mut words = self.0.as_chunks::<4>().0;
        for run in base.chunks_mut(RUN) {
            let Some((mask, rest)) = words.split_first() else { break };
            let mask = u32::from_le_bytes(*mask);
            let (changed, rest) = rest.split_at(mask.count_ones() as usize);
            let values = changed.iter().map(|&word| f64::from(f32::from_le_bytes(word)));
            if changed.len() == run.len() {
                run.iter_mut().zip(values).for_each(|(to, value)| *to = value);
            } else {
                places(mask).zip(values).for_each(|(at, value)| run[at] = value);
            }
            words = rest;
        }
        base
    }
}

/// The positions of a mask's set bits, in rising order.
fn places(mut mask: u32) -> impl Iterator<Item = usize> {
    (0..mask.count_ones()).map(move |_| {
        let place = mask.trailing_zeros();
        mask &= mask - 1;
        place as usize
    })
}

impl Serialize for PackedFloats {
    fn serialize<To: Serializer>(&self, serializer: To) -> Result<To::Ok, To::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for PackedFloats {
    fn deserialize<From: Deserializer<'de>>(deserializer: From) -> Result<Self, From::Error> {
        Vec::deserialize(deserializer).map(|bytes| Self(bytes.into()))
    }
}

/// The lower triangle of a covariance, column by column.
#[derive(Clone, Serialize, Deserialize)]
pub struct PackedCovariance {
    size: usize,
    triangle: PackedFloats,
}

impl PackedCovariance {
    pub fn new(covariance: &Matrix) -> Self {
        let size = covariance.nrows();
        // Rounding lowers an eigenvalue of the correlations by at most this, so adding it keeps them positive.
        let margin = 0.5 * size as f64 * f64::from(f32::EPSILON);
        let mut triangle = Vec::with_capacity(size * (size + 1) / 2);
        for column in 0..size {
            let (variance, below) = covariance.as_slice()[column * size..][column..size].split_at(1);
            triangle.push(variance[0] * (1.0 + margin));
            triangle.extend_from_slice(below);
        }
        Self { size, triangle: PackedFloats::new(&triangle) }
    }

    pub fn unpack(&self) -> Matrix {
        symmetric(&self.triangle.unpack(self.size * (self.size + 1) / 2), self.size)
    }
}

/// The matrix with this lower triangle, given column by column.
pub fn symmetric(mut triangle: &[f64], size: usize) -> Matrix {
    let mut values: Vec<f64> = Vec::with_capacity(size * size);
    for column in 0..size {
        let (lower, rest) = triangle.split_at(size - column);
        values.resize(values.len() + column, 0.0);
        values.extend_from_slice(lower);
        triangle = rest;
    }
    let mut matrix = Matrix::from_vec(size, size, values);
    matrix.fill_upper_triangle_with_lower_triangle();
    matrix
}

/// A value for each channel, which takes no room while it is the default.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PerChannel<T>(Vec<(usize, T)>);

impl<T: Default + PartialEq> PerChannel<T> {
    /// `None` stands for the default.
    pub fn get(&self, channel: usize) -> Option<&T> {
        self.place(channel).ok().map(|at| &self.0[at].1)
    }

    /// Those that are not the default, by rising channel.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        self.0.iter().map(|(channel, value)| (*channel, value))
    }

    pub fn change<Outcome>(&mut self, channel: usize, change: impl FnOnce(&mut T) -> Outcome) -> Outcome {
        let place = self.place(channel);
        let mut fresh = T::default();
        let outcome = change(place.map_or(&mut fresh, |at| &mut self.0[at].1));
        match place {
            Ok(at) if self.0[at].1 == fresh => drop(self.0.remove(at)),
            Err(at) if fresh != T::default() => self.0.insert(at, (channel, fresh)),
            _ => return outcome,
        }
        self.0.shrink_to_fit();
        outcome
    }

    fn place(&self, channel: usize) -> Result<usize, usize> {
        self.0.binary_search_by_key(&channel, |(channel, _)| *channel)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::numeric::Vector;

    #[test]
    fn packing_rounds_and_leaves_out_what_the_base_has() {
        for length in [0, 1, 31, 32, 33, 100] {
            let values: Vec<f64> =
                (0..length).map(|k| if k > 40 && k % 3 > 0 { 0.0 } else { 0.1 + k as f64 }).collect();
            let rounded: Vec<f64> = values.iter().map(|&value| f64::from(value as f32)).collect();
            assert_eq!(PackedFloats::new(&values).unpack(length), rounded);
            assert_eq!(
                PackedFloats::changes(&values, &vec![7.1; length]).over(vec![f64::from(7.1f32); length]),
                rounded
            );
            assert_eq!(PackedFloats::changes(&values, &rounded).0.len(), 4 * length.div_ceil(RUN));
        }
        let odd = PackedFloats::new(&[f64::NAN, -1e300]).unpack(2);
        assert!(odd[0].is_nan() && odd[1] == f64::from(f32::MIN));
    }

    #[test]
    fn a_singular_covariance_stays_a_covariance() {
        for size in [2, 7, 112] {
            let axis = Vector::from_fn(size, |k, _| (k as f64 + 0.3).sin() * 10f64.powi(k as i32 % 5));
            let covariance = &axis * axis.transpose();
            let unpacked = PackedCovariance::new(&covariance).unpack();
            assert!((&unpacked - &covariance).component_div(&covariance).amax() < 1e-5);
            assert!(unpacked.cholesky().is_some());
        }
    }

    #[test]
    fn a_channel_that_is_back_at_the_default_takes_no_room() {
        let mut counts = PerChannel::<i32>::default();
        for (channel, by) in [(5, 1), (2, 3), (9, 0), (7, 4), (5, -1)] {
            counts.change(channel, |count| *count += by);
        }
        assert_eq!(counts.iter().collect::<Vec<_>>(), [(2, &3), (7, &4)]);
        assert_eq!((counts.get(7), counts.get(5), counts.0.capacity()), (Some(&4), None, 2));
    }
}
