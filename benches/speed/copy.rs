//! The limit: reads a Parquet file and writes it again, on all cores, with undrift's own crate and settings.
//!
//! `copy FILE FOLDER`

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::thread;

use arrow::array::RecordBatchReader;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::basic::Compression;
use parquet::file::properties::{EnabledStatistics, WriterProperties};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Rewrites every `stride`th row group from `first` on.
fn rewrite(from: &Path, to: &Path, first: usize, stride: usize) -> Result<()> {
    let builder = ParquetRecordBatchReaderBuilder::try_new(File::open(from)?)?;
    let groups = (first..builder.metadata().num_row_groups()).step_by(stride).collect();
    let reader = builder.with_row_groups(groups).with_batch_size(8192).build()?;
    let mut properties =
        WriterProperties::builder().set_compression(Compression::SNAPPY).set_max_row_group_bytes(Some(24 << 20));
    for field in reader.schema().fields().iter().filter(|field| field.data_type().is_floating()) {
        properties = properties
            .set_column_dictionary_enabled(field.name().as_str().into(), false)
            .set_column_statistics_enabled(field.name().as_str().into(), EnabledStatistics::None);
    }
    let mut writer = ArrowWriter::try_new(File::create(to)?, reader.schema(), Some(properties.build()))?;
    for batch in reader {
        writer.write(&batch?)?;
    }
    writer.close()?;
    Ok(())
}

fn main() -> Result<()> {
    let [from, folder] = &Vec::from_iter(std::env::args_os().skip(1).map(PathBuf::from))[..] else {
        return Err("give a file and a folder".into());
    };
    let cores = thread::available_parallelism()?.get();
    fs::create_dir_all(folder)?;
    thread::scope(|scope| {
        let part =
            |core: usize| scope.spawn(move || rewrite(from, &folder.join(format!("{core}.parquet")), core, cores));
        Vec::from_iter((0..cores).map(part)).into_iter().try_for_each(|part| part.join().map_err(|_| "a panic")?)
    })
}
