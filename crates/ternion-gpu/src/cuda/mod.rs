//! NVIDIA's driver and compiler, both loaded at run time.

mod api;
mod context;
mod nvrtc;
mod objects;

pub use context::{Context, Geometry, devices};
pub use nvrtc::Nvrtc;
pub use objects::{DeviceMemory, Event, Function, Graph, Module, PinnedMemory};

/// Declares a struct of C functions that are looked up in a library, which it keeps loaded.
macro_rules! bindings {
    ($name:ident { $(fn $function:ident($($parameter:ty),*);)* }) => {
        #[expect(non_snake_case, reason = "these are the library's names")]
        pub struct $name {
            $(pub $function: unsafe extern "C" fn($($parameter),*) -> i32,)*
            _library: libloading::Library,
        }

        impl $name {
            /// # Safety
            /// `path` must be the library whose functions are declared here.
            pub unsafe fn open(path: &std::path::Path) -> Result<Self, libloading::Error> {
                // SAFETY: the caller vouches for the library, and so for its initializers and these signatures.
                unsafe {
                    let library = libloading::Library::new(path.as_os_str())?;
                    Ok(Self { $($function: *library.get(stringify!($function))?,)* _library: library })
                }
            }
        }
    };
}
use bindings;
