//! Remedies for what CUDA and the libraries on it say when they fail.

/// Words in a log, in lower case, and the remedy. The more telling ones come first.
const KNOWN: &[(&[&str], &str)] = &[
    (
        &["error 35 ", "driver version is insufficient", "driver on your system is too old"],
        "the host's driver is older than the image's CUDA: upgrade it, or use an image with an older CUDA",
    ),
    (&["error 34 ", "stub library"], "a CUDA `stubs` folder is on the library path: take it out of LD_LIBRARY_PATH"),
    (
        &["error 209 ", "no kernel image is available"],
        "a library has no code for this GPU: use a build for its architecture",
    ),
    (
        &["error 222 ", "compiled with an unsupported toolchain"],
        "the image's PTX is newer than the driver: upgrade the driver, or use a build with machine code for this GPU",
    ),
    (
        &["error 221 ", "jit compiler library not found"],
        "the driver's libnvidia-ptxjitcompiler did not reach the container: install it on the host, and make the CDI spec again",
    ),
    (
        &["error 802", "system not yet initialized"],
        "the fabric manager is not ready: start nvidia-fabricmanager, at the driver's own version",
    ),
    (
        &["error 803", "unsupported display driver"],
        "libcuda does not match the kernel's driver: take the image's CUDA `compat` folder off the library path, or reboot a host whose driver was upgraded",
    ),
    (
        &["error 804", "forward compatibility was attempted"],
        "the image's `compat` libraries work only on data-centre GPUs: upgrade the host's driver",
    ),
    (&["error 46 ", "busy or unavailable"], "another process holds the GPU in exclusive mode: see `nvidia-smi`"),
    (&["error 214 ", "uncorrectable ecc"], "the GPU's memory has errors: take this node out of service"),
    (&["error 999 "], "/dev/nvidia-uvm is missing or stale: run `nvidia-modprobe -u -c 0` on the host"),
    (&["error 2 ", "out of memory"], "the GPU's memory is in use: see `nvidia-smi`, and choose free GPUs with --gpus"),
    (&["ibv_reg_mr", "ibv_create_cq", "rlimit_memlock"], "the memlock limit is too low: see the memlock check"),
    (&["/dev/shm/nccl", "bus error"], "shared memory is too small: raise `shm-size` in [run]"),
    (
        &["undefined symbol: _zn3c10", "undefined symbol: _zn2at", "undefined symbol: _zn5torch"],
        "an extension was built for another torch: build it from source against the image's",
    ),
    (&["undefined symbol: uc"], "a second UCX shadows the base's: leave apt's MPI and UCX packages out"),
    (
        &["cuda_home", "ninja is required", "python.h: no such", "cuda extension for fp8"],
        "ModelOpt compiles an extension at first use: the image needs nvcc, g++, ninja and python3-dev",
    ),
    (
        &["unrecognized arguments", "unexpected keyword argument", "required keyword-only argument"],
        "this version's interface is not one that mlimg knows; its log says what differs",
    ),
    (
        &["nccl error", "ncclsystemerror", "ncclunhandledcudaerror"],
        "the GPUs cannot reach each other: the log has NCCL's reason, and `nvidia-smi topo -m` the links",
    ),
];

pub fn remedy(log: &str) -> Option<&'static str> {
    let log = log.to_lowercase();
    KNOWN.iter().find(|(signs, _)| signs.iter().any(|sign| log.contains(sign))).map(|(_, remedy)| *remedy)
}
