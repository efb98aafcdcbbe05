//! Corrects one device's rows as they come, the way that a deployed policy would.
//!
//! ```text
//! cargo run --example follow -- fleet.model < rows.txt
//! ```
//!
//! Each line is a time in seconds and then the model's columns, separated by commas. An empty line
//! ends the episode.

use std::error::Error;

use undrift::{Corrector, Model};

fn main() -> Result<(), Box<dyn Error>> {
    let model = Model::load(std::env::args().nth(1).ok_or("name the model file")?)?;
    eprintln!("each line: time,{}", model.columns().join(","));
    let mut corrector = Corrector::new(&model);
    for line in std::io::stdin().lines() {
        let line = line?;
        if line.trim().is_empty() {
            corrector.end_episode();
        } else {
            let numbers = line.split(',').map(|cell| cell.trim().parse()).collect::<Result<Vec<f64>, _>>()?;
            println!("{:?}", corrector.push(numbers[0], &numbers[1..])?.values);
        }
        corrector.take_alarms().iter().for_each(|alarm| eprintln!("{}", alarm.message));
    }
    corrector.end_episode();
    for (name, posterior) in model.channels().iter().zip(corrector.posterior()) {
        let bias = posterior.bias;
        eprintln!("{name}: {}, bias {:.3} ({:.3} to {:.3})", posterior.verdict.name(), bias.mean, bias.low, bias.high);
    }
    Ok(())
}
