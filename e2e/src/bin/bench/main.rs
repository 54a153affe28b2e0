//! Benchmarks against the lab. `just bench NAME` builds everything for release and runs one.

// Everything here is a test, where a panic is the way to fail.
#![allow(clippy::panic, clippy::unwrap_used, clippy::expect_used)]

mod arbiter;
mod backup;
mod drain;
mod fleet;
mod growth;
mod ha;
mod host;
mod keystone;
mod machines;
mod measure;
mod nova;
mod peers;
mod simulated;

use comfy_table::{Table, presets};
use serde_json::{Map, Value};

/// One line of a result, as column names and values.
pub type Row = Vec<(&'static str, Value)>;

#[tokio::main]
async fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (name, choices) = arguments.split_first().expect("usage: bench NAME [SCENARIO...]");
    let rows = match name.as_str() {
        "arbiter" => arbiter::run().await,
        "backup" => backup::run(),
        "drain" => drain::run(choices).await,
        "fleet" => fleet::run().await,
        "growth" => growth::run(),
        "ha" => ha::run(),
        "host" => host::run().await,
        "keystone" => keystone::run().await,
        "machines" => machines::run(),
        "nova" => nova::run(),
        _ => panic!("there is no benchmark {name}; hack/bench lists them"),
    };

    let cell = |(_, value): &(_, Value)| match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        number => number.to_string(),
    };
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(rows[0].iter().map(|(column, _)| column));
    eprintln!("{}", table.add_rows(rows.iter().map(|row| row.iter().map(cell))));
    let object = |row: Row| row.into_iter().map(|(column, value)| (column.into(), value)).collect::<Map<_, _>>();
    println!("{:#}", rows.into_iter().map(object).collect::<Value>());
}
