//! The versions of mapped libraries, from their real file names or the wheels that they came in.

use std::path::Path;

use observer_host::target::ProcView;
use observer_model::LibraryVersion;

/// The largest environments have a few thousand entries.
const MAX_ENTRIES: usize = 16_384;
const MAX_PATH_BYTES: usize = 4096;

pub(super) struct LibraryKind {
    name: &'static str,
    /// The end of its path, up to the first dot of the file's name.
    stem: &'static str,
    /// The folder that its wheel installs, and that wheel's name without any `_cu12`.
    wheel: Option<(&'static str, &'static str)>,
}

const fn kind(name: &'static str, stem: &'static str) -> LibraryKind {
    LibraryKind { name, stem, wheel: None }
}

const KINDS: [LibraryKind; 12] = [
    kind("CUDA driver", "/libcuda"),
    kind("CUDA runtime", "/libcudart").of("nvidia", "nvidia_cuda_runtime"),
    kind("cuBLAS", "/libcublas").of("nvidia", "nvidia_cublas"),
    kind("cuDNN", "/libcudnn").of("nvidia", "nvidia_cudnn"),
    kind("NCCL", "/libnccl").of("nvidia", "nvidia_nccl"),
    kind("HIP", "/libamdhip64"),
    kind("rocBLAS", "/librocblas"),
    kind("MIOpen", "/libMIOpen"),
    kind("RCCL", "/librccl"),
    // Unlike libtorch, this stays beside the metadata under conda too.
    kind("PyTorch", "/torch/_C").of("torch", "torch"),
    kind("Triton", "/libtriton").of("triton", "triton"),
    kind("ggml", "/libggml-base"),
];

pub(super) fn kind_of(path: &str) -> Option<&'static LibraryKind> {
    let (_, file) = path.rsplit_once('/').filter(|_| path.len() <= MAX_PATH_BYTES)?;
    let stem =
        &path[..path.len() - file.len() + file.find('.').filter(|_| file.contains(".so"))?];
    // A wheel that bundles a library adds a hash to its name.
    let bundled =
        stem.rsplit_once('-').filter(|parts| parts.1.bytes().all(|byte| byte.is_ascii_hexdigit()));
    KINDS.iter().find(|kind| bundled.map_or(stem, |parts| parts.0).ends_with(kind.stem))
}

impl LibraryKind {
    const fn of(self, folder: &'static str, wheel: &'static str) -> Self {
        Self { wheel: Some((folder, wheel)), ..self }
    }

    pub fn describe(&self, view: ProcView, path: &str) -> LibraryVersion {
        let by_name = || Some(path.rsplit('/').next()?.split_once(".so.")?.1.into());
        // Every release of a driver is `libcuda.so.1`.
        let version =
            self.wheel_version(view, path).or_else(by_name).filter(|version| version != "1");
        LibraryVersion { name: self.name.into(), version, path: path.into() }
    }

    fn wheel_version(&self, view: ProcView, path: &str) -> Option<String> {
        let (folder, wheel) = self.wheel?;
        let (packages, _) = path.rsplit_once(&format!("/{folder}/"))?;
        let names = view.list(Path::new(packages), MAX_ENTRIES);
        let mut versions = names.iter().filter_map(|name| {
            let (variant, version) = name.strip_prefix(wheel)?.split_once('-')?;
            let is_cuda_series = |text: &str| text.parse::<u8>().is_ok();
            let fits =
                variant.is_empty() || variant.strip_prefix("_cu").is_some_and(is_cuda_series);
            version.strip_suffix(".dist-info").filter(|_| fits)
        });
        // With two installed over each other, either could be the one that is loaded.
        versions.next().filter(|_| versions.next().is_none()).map(String::from)
    }
}

#[cfg(test)]
mod tests {
    use observer_model::Pid;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_version_comes_from_the_wheel_or_else_from_the_name() {
        let packages = tempfile::tempdir().unwrap();
        for wheel in [
            "torch-2.9.0+cu128",
            "torchvision-0.24.0",
            "nvidia_cudnn_cu12-9.10.2.21",
            "nvidia_cudnn_frontend-1.14.1",
            "nvidia_cuda_runtime-13.0.48",
            "nvidia_nccl_cu12-2.27.3",
            "nvidia_nccl_cu13-2.28.9",
        ] {
            std::fs::create_dir(packages.path().join(format!("{wheel}.dist-info"))).unwrap();
        }
        let described = |file| {
            let path = format!("{}/{file}", packages.path().display());
            let found =
                kind_of(&path)?.describe(ProcView::main_thread(Pid(std::process::id())), &path);
            Some(format!("{} {}", found.name, found.version.unwrap_or("unknown".into())))
        };
        for (file, wanted) in [
            ("torch/_C.cpython-312-x86_64-linux-gnu.so", "PyTorch 2.9.0+cu128"),
            ("nvidia/cudnn/lib/libcudnn.so.9", "cuDNN 9.10.2.21"),
            ("nvidia/cu13/lib/libcudart.so.13", "CUDA runtime 13.0.48"),
            ("nvidia/nccl/lib/libnccl.so.2", "NCCL 2"),
            ("torch/lib/libcudart-d0da41ae.so.11.0", "CUDA runtime 11.0"),
            ("lib/libcuda.so.595.45.04", "CUDA driver 595.45.04"),
            ("lib/libcuda.so.1", "CUDA driver unknown"),
            ("lib/libggml-base.so.0.12.0", "ggml 0.12.0"),
            ("torch/lib/libamdhip64.so", "HIP unknown"),
        ] {
            assert_eq!(described(file).as_deref(), Some(wanted));
        }
        for file in ["libcudnn_ops.so.9", "libcublasLt.so.12", "torchvision/_C.so", "libcuda.txt"] {
            assert_eq!(described(file), None);
        }
    }

    proptest! {
        #![proptest_config(observer_model::testing::seeded(128))]

        #[test]
        fn a_library_is_known_in_any_folder_and_under_any_hash_or_version(
            folder in "[a-zé./ -]{0,20}",
            suffix in r"(-[0-9a-f]{8})?\.so(\.[0-9]{1,3}){0,3}",
        ) {
            let name = |stem| kind_of(&format!("{folder}/{stem}{suffix}")).map(|kind| kind.name);
            prop_assert_eq!((name("libnccl"), name("libother")), (Some("NCCL"), None));
        }
    }
}
