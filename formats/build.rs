//! Generates the protobuf types, their descriptors and the table of gRPC methods from `proto/`.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use protox::prost_reflect::DescriptorPool;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut files =
        fs::read_dir("proto")?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|path| path.is_file());
    files.sort();
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_source_info(true).open_files(files)?;
    prost_build::Config::new().bytes(["."]).compile_fds(compiler.file_descriptor_set())?;

    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let descriptors = out_dir.join("descriptors.bin");
    fs::write(&descriptors, compiler.include_source_info(false).encode_file_descriptor_set())?;
    println!("cargo::metadata=descriptors={}", descriptors.display());

    // The health service is added only now, so that it stays out of the descriptors. Their users look methods
    // up by bare name, and it has a `Watch` of its own.
    compiler.open_file("proto/grpc/health.proto")?;
    fs::write(out_dir.join("grpc_methods.rs"), method_table(&compiler.descriptor_pool()))?;
    Ok(())
}

/// Lists every method as a call of the macro in `src/grpc_method.rs`.
fn method_table(pool: &DescriptorPool) -> String {
    let mut lines = Vec::new();
    for service in pool.services() {
        let service_name = service.full_name();
        // etcd's method names are unique across its services, so only those of the health service need a prefix.
        let prefix = if service.name() == "Health" { "Health" } else { "" };
        for method in service.methods() {
            let name = method.name();
            let kind = match (method.is_client_streaming(), method.is_server_streaming()) {
                (false, false) => "Unary",
                (false, true) => "ServerStream",
                (true, true) => "BidiStream",
                (true, false) => {
                    panic!("{name} streams only its requests, which the server does not support")
                }
            };
            lines.push(format!("    {prefix}{name} {service_name:?} {name:?} {kind},\n"));
        }
    }
    format!("grpc_methods! {{\n{}}}\n", lines.concat())
}
