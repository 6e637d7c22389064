//! The flags that `run` and `verify` share.

#[derive(clap::Args)]
pub struct Gpus {
    /// Use this machine's GPUs: all, or those in CUDA_VISIBLE_DEVICES
    #[arg(long)]
    pub gpu: bool,
    /// Use only these GPUs, by index or UUID
    #[arg(long, value_name = "0,1", value_delimiter = ',')]
    pub gpus: Vec<String>,
}
