//! A Gaussian over a long vector of which only a few entries are uncertain.

use crate::forecast::conformal::MvNormal;
use crate::numeric::kernels::{add_outer, add_scaled, column, dot, product};
use crate::numeric::{Matrix, Vector};

#[derive(Clone)]
pub struct Gaussian {
    pub mean: Vec<f64>,
    /// The uncertain entries, in rising order; the others are known exactly.
    pub free: Vec<usize>,
    /// Over `free`.
    pub covariance: Matrix,
}

impl Gaussian {
    pub fn certain(mean: Vec<f64>) -> Self {
        Self { mean, free: Vec::new(), covariance: Matrix::zeros(0, 0) }
    }

    pub fn place(&self, entry: usize) -> Option<usize> {
        self.free.binary_search(&entry).ok()
    }

    pub fn covariance_of(&self, first: usize, second: usize) -> f64 {
        self.place(first).zip(self.place(second)).map_or(0.0, |at| self.covariance[at])
    }

    pub fn variance(&self, entry: usize) -> f64 {
        self.covariance_of(entry, entry).max(0.0)
    }

    /// Makes these entries free, with zero variance.
    pub fn augment(&mut self, entries: impl IntoIterator<Item = usize>) {
        let mut free: Vec<usize> = entries.into_iter().filter(|&entry| self.place(entry).is_none()).collect();
        if free.is_empty() {
            return;
        }
        free.extend(&self.free);
        free.sort_unstable();
        free.dedup();
        let mut covariance = Matrix::zeros(free.len(), free.len());
        self.add_covariance_to(&mut covariance, &free, 1.0);
        (self.free, self.covariance) = (free, covariance);
    }

    fn add_covariance_to(&self, target: &mut Matrix, free: &[usize], weight: f64) {
        if free.len() == self.free.len() {
            return add_scaled(target.as_mut_slice(), weight, self.covariance.as_slice());
        }
        let places: Vec<usize> = self.free.iter().map(|entry| free.partition_point(|other| other < entry)).collect();
        for (column, &to) in self.covariance.column_iter().zip(&places) {
            for (value, &row) in column.iter().zip(&places) {
                target[(row, to)] += weight * value;
            }
        }
    }

    /// Drops the variance of these entries, and keeps their means.
    pub fn fix_at_mean(&mut self, pinned: impl Fn(usize) -> bool) {
        let kept: Vec<usize> = (0..self.free.len()).filter(|&place| !pinned(self.free[place])).collect();
        if kept.len() < self.free.len() {
            self.covariance = Matrix::from_fn(kept.len(), kept.len(), |a, b| self.covariance[(kept[a], kept[b])]);
            self.free.retain(|&entry| !pinned(entry));
        }
    }

    /// Makes these entries exactly zero.
    pub fn clear(&mut self, cleared: impl Fn(usize) -> bool) {
        self.free.iter().filter(|&&entry| cleared(entry)).for_each(|&entry| self.mean[entry] = 0.0);
        self.fix_at_mean(cleared);
    }

    /// The marginal distribution of these entries.
    pub fn block(&self, entries: &[usize]) -> MvNormal {
        let places: Vec<Option<usize>> = entries.iter().map(|&entry| self.place(entry)).collect();
        let of = |a: usize, b: usize| places[a].zip(places[b]).map_or(0.0, |at| self.covariance[at]);
        MvNormal {
            mean: Vector::from_iterator(entries.len(), entries.iter().map(|&entry| self.mean[entry])),
            covariance: Matrix::from_fn(entries.len(), entries.len(), of),
        }
    }

    /// Adds an independent Gaussian to these entries. Known entries stay known.
    pub fn add(&mut self, entries: &[usize], mean: &Vector, covariance: &Matrix) {
        self.shift(entries, mean);
        self.add_noise(entries, covariance, 1.0);
    }

    /// `m ← m + by` on those of these entries that are free.
    pub fn shift(&mut self, entries: &[usize], by: &Vector) {
        self.places(entries).into_iter().for_each(|(index, _)| self.mean[entries[index]] += by[index]);
    }

    /// `P ← P + scale × covariance` on those of these entries that are free.
    pub fn add_noise(&mut self, entries: &[usize], covariance: &Matrix, scale: f64) {
        let places = self.places(entries);
        let size = self.free.len();
        for &(index, place) in &places {
            let (to, from) = (&mut self.covariance.as_mut_slice()[place * size..][..size], column(covariance, index));
            places.iter().for_each(|&(index, place)| to[place] += scale * from[index]);
        }
    }

    /// For each of these entries that is uncertain: its index among them, and its place.
    fn places(&self, entries: &[usize]) -> Vec<(usize, usize)> {
        entries.iter().enumerate().filter_map(|(index, &entry)| Some((index, self.place(entry)?))).collect()
    }

    /// `entries ← weights × entries`. Known entries must be zero, and stay so.
    pub fn transform(&mut self, entries: &[usize], weights: &Matrix) {
        let (indices, places): (Vec<usize>, Vec<usize>) = self.places(entries).into_iter().unzip();
        let weights = Matrix::from_fn(places.len(), places.len(), |a, b| weights[(indices[b], indices[a])]);
        let before: Vec<f64> = indices.iter().map(|&index| self.mean[entries[index]]).collect();
        let columns = product(&self.covariance.select_columns(&places), &weights);
        let inner = product(&weights.transpose(), &columns.select_rows(&places));
        for (k, &place) in places.iter().enumerate() {
            self.mean[self.free[place]] = dot(column(&weights, k), &before);
            self.covariance.set_column(place, &columns.column(k));
            self.covariance.row_mut(place).tr_copy_from(&columns.column(k));
        }
        for (k, &place) in places.iter().enumerate() {
            places.iter().enumerate().for_each(|(j, &row)| self.covariance[(row, place)] = inner[(j, k)]);
        }
    }

    /// The variance of a weighted sum of entries.
    pub fn variance_of(&self, terms: &[(usize, f64)]) -> f64 {
        let with = |&(first, by): &(usize, f64)| {
            by * terms.iter().map(|&(second, weight)| weight * self.covariance_of(first, second)).sum::<f64>()
        };
        terms.iter().map(with).sum::<f64>().max(0.0)
    }

    /// The Kalman update by one scalar `hᵀ θ`, with `terms` as `h`: `S = hᵀ P h + noise`,
    /// `m ← m + P h × innovation / S` and `P ← P − P h hᵀ P / S`.
    pub fn condition(&mut self, terms: &[(usize, f64)], innovation: f64, noise: f64) {
        let variance = self.variance_of(terms) + noise;
        let mut cross = Vector::zeros(self.free.len());
        for &(entry, weight) in terms {
            if let Some(at) = self.place(entry) {
                cross.axpy(weight, &self.covariance.column(at), 1.0);
            }
        }
        self.free.iter().zip(&cross).for_each(|(&entry, by)| self.mean[entry] += by * innovation / variance);
        add_outer(&mut self.covariance, -1.0 / variance, cross.as_slice(), cross.as_slice());
    }

    /// Adds to the covariance of two entries, in that order only. Known entries stay known.
    pub fn widen(&mut self, first: usize, second: usize, by: f64) {
        if let (Some(row), Some(column)) = (self.place(first), self.place(second)) {
            self.covariance[(row, column)] += by;
        }
    }

    /// `target ← kept × target + Σ weight × source`, in the covariance only.
    pub fn mix_covariance(&mut self, target: usize, kept: f64, sources: &[(usize, f64)]) {
        let Some(to) = self.place(target) else { return };
        let mut column = kept * self.covariance.column(to);
        let sources = || sources.iter().filter_map(|&(entry, weight)| Some((self.place(entry)?, weight)));
        sources().for_each(|(from, weight)| column.axpy(weight, &self.covariance.column(from), 1.0));
        column[to] = kept * column[to] + sources().map(|(from, weight)| weight * column[from]).sum::<f64>();
        self.covariance.set_column(to, &column);
        self.covariance.row_mut(to).tr_copy_from(&column);
    }

    /// Moment matching: `m = Σ w m_i` and `P = Σ w (P_i + (m_i − m)(m_i − m)ᵀ)`, for weights that sum to one.
    pub fn merge(parts: &[(f64, &Gaussian)]) -> Self {
        let mut merged = Self::certain(vec![0.0; parts[0].1.mean.len()]);
        merged.augment(parts.iter().flat_map(|(_, part)| part.free.iter().copied()));
        parts.iter().for_each(|(share, part)| add_scaled(&mut merged.mean, *share, &part.mean));
        for &(share, part) in parts {
            part.add_covariance_to(&mut merged.covariance, &merged.free, share);
            let apart = Vec::from_iter(merged.free.iter().map(|&entry| part.mean[entry] - merged.mean[entry]));
            add_outer(&mut merged.covariance, share, &apart, &apart);
        }
        merged
    }
}
