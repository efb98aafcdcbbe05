//! Reads an output table back.

use std::fs::File;
use std::path::{Path, PathBuf};

use arrow::array::{AsArray, BooleanArray, RecordBatch, RecordBatchReader};
use arrow::compute::{SortColumn, cast, concat_batches, filter_record_batch, lexsort_to_indices, take_record_batch};
use arrow::datatypes::{DataType, Float64Type};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

/// Sorted by whichever of these it has, so that the number of workers does not show.
const ORDER: [&str; 11] =
    ["device", "time", "start", "from_row", "episode", "channel", "kind", "state", "source", "partition", "position"];

#[derive(Clone, Debug, PartialEq)]
pub struct Table(pub RecordBatch);

pub fn write_parquet(path: &Path, batch: &RecordBatch) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    let mut writer = ArrowWriter::try_new(File::create(path).unwrap(), batch.schema(), None).unwrap();
    writer.write(batch).unwrap();
    writer.close().unwrap();
}

pub fn files_in(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| files_in(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

impl Table {
    /// A file, or a folder of them.
    pub fn read(path: &Path) -> Self {
        let files = files_in(path);
        let open = |path| ParquetRecordBatchReaderBuilder::try_new(File::open(path).unwrap()).unwrap().build().unwrap();
        let readers: Vec<_> = files.iter().map(open).collect();
        let schema = readers[0].schema();
        let all =
            concat_batches(&schema, &readers.into_iter().flatten().map(Result::unwrap).collect::<Vec<_>>()).unwrap();
        let keys: Vec<SortColumn> = ORDER
            .iter()
            .filter_map(|name| Some(SortColumn { values: all.column_by_name(name)?.clone(), options: None }))
            .collect();
        Self(take_record_batch(&all, &lexsort_to_indices(&keys, None).unwrap()).unwrap())
    }

    pub fn len(&self) -> usize {
        self.0.num_rows()
    }

    pub fn type_of(&self, name: &str) -> DataType {
        self.0[name].data_type().clone()
    }

    /// NaN where null.
    pub fn floats(&self, name: &str) -> Vec<f64> {
        cast(&self.0[name], &DataType::Float64)
            .unwrap()
            .as_primitive::<Float64Type>()
            .iter()
            .map(|value| value.unwrap_or(f64::NAN))
            .collect()
    }

    /// Empty where null.
    pub fn lists(&self, name: &str) -> Vec<Vec<f64>> {
        let lists = self.0[name].as_list::<i32>().iter();
        lists
            .map(|list| list.map_or_else(Vec::new, |list| list.as_primitive::<Float64Type>().values().to_vec()))
            .collect()
    }

    /// Empty where null.
    pub fn texts(&self, name: &str) -> Vec<String> {
        cast(&self.0[name], &DataType::Utf8)
            .unwrap()
            .as_string::<i32>()
            .iter()
            .map(|text| text.unwrap_or("").to_owned())
            .collect()
    }

    pub fn only(&self, name: &str, value: &str) -> Self {
        Self(
            filter_record_batch(
                &self.0,
                &BooleanArray::from(self.texts(name).iter().map(|text| text == value).collect::<Vec<_>>()),
            )
            .unwrap(),
        )
    }
}
