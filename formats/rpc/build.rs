//! Generates the gRPC clients from the descriptors that `retcd-formats` has built.

use std::error::Error;

use prost::Message;
use prost_types::FileDescriptorSet;

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::var("DEP_RETCD_PROTOS_DESCRIPTORS")?;
    println!("cargo::rerun-if-changed={path}");
    let descriptors = FileDescriptorSet::decode(&*std::fs::read(path)?)?;
    let mut builder = tonic_prost_build::configure().build_transport(false).build_server(false);
    for package in ["etcdserverpb", "v3electionpb", "v3lockpb"] {
        builder = builder.extern_path(format!(".{package}"), format!("::retcd_formats::{package}"));
    }
    Ok(builder.compile_fds(descriptors)?)
}
