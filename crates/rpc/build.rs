use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    const ROOT: &str = "../../proto";
    println!("cargo::rerun-if-changed={ROOT}");

    let mut compiler = protox::Compiler::new([ROOT])?;
    compiler.include_source_info(true).include_imports(true);
    compiler.open_files(["drover/v1/agent.proto", "drover/v1/enrolment.proto"])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), compiler.encode_file_descriptor_set())?;

    // The agent's journal stores some of these messages as JSON.
    tonic_prost_build::configure()
        // Few guests have one, and a controller holds a hundred thousand guests.
        .boxed(".drover.v1.Instance.policy")
        .boxed(".drover.v1.Instance.owner")
        // So that equal guests give equal XML.
        .btree_map(".drover.v1.Guest")
        .message_attribute(".", "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]")
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
