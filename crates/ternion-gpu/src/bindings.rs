//! Binds C libraries that are found at run time.

use std::path::{Path, PathBuf};

/// Declares a struct of C functions that return a status. It keeps their library loaded. With `for vendor`, a function
/// has one name for each vendor.
macro_rules! bindings {
    ($name:ident { $(fn $function:ident($($parameter:ty),*);)* }) => {
        $crate::bindings::bindings!(@declare $name { $(fn $function($($parameter),*) = stringify!($function);)* } ());
    };
    ($name:ident for $vendor:ident { $(fn $function:ident($($parameter:ty),*) as $cuda:literal | $rocm:literal;)* }) => {
        $crate::bindings::bindings!(
            @declare $name { $(fn $function($($parameter),*) = $vendor.pick($cuda, $rocm);)* } ($vendor)
        );
    };
    (@declare $name:ident { $(fn $function:ident($($parameter:ty),*) = $symbol:expr;)* } ($($vendor:ident)?)) => {
        #[allow(non_snake_case, reason = "these may be the library's names")]
        pub struct $name {
            $(pub $function: unsafe extern "C" fn($($parameter),*) -> i32,)*
            _library: libloading::Library,
        }

        impl $name {
            /// # Safety
            /// `path` must be the library whose functions are declared here.
            pub unsafe fn open(
                path: &std::path::Path,
                $($vendor: $crate::target::Vendor)?
            ) -> Result<Self, libloading::Error> {
                // SAFETY: the caller vouches for the library, and so for its initializers and these signatures.
                unsafe {
                    let library = libloading::Library::new(path.as_os_str())?;
                    Ok(Self { $($function: *library.get($symbol)?,)* _library: library })
                }
            }
        }
    };
}
pub(crate) use bindings;

/// The entries of `folder` whose names contain `part`, in order.
pub fn entries(folder: &Path, part: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<_> =
        entries.filter(|entry| entry.file_name().to_string_lossy().contains(part)).map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The package folders of the Python that this program was installed into, of each on `PATH`, and of the user.
pub fn python_packages() -> impl Iterator<Item = PathBuf> {
    let program = std::env::current_exe().and_then(std::fs::canonicalize).ok();
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let bins =
        program.and_then(|it| Some(it.parent()?.to_owned())).into_iter().chain(std::env::split_paths(&search_path));
    let prefixes: Vec<_> = bins.filter_map(|bin| Some(bin.parent()?.to_owned())).collect();
    let prefixes = prefixes.into_iter().filter(|prefix| prefix.is_absolute());
    let prefixes = prefixes.chain(dirs::home_dir().map(|home| home.join(".local")));
    let pythons =
        prefixes.flat_map(|prefix| [entries(&prefix.join("lib"), "python3"), vec![prefix.join("Lib")]].concat());
    let on_windows = dirs::data_dir().filter(|_| cfg!(windows)).map(|data| entries(&data.join("Python"), "Python3"));
    pythons.chain(on_windows.into_iter().flatten()).flat_map(|python| entries(&python, "-packages"))
}
