//! The types that the eBPF programs share with the observer.
//!
//! This is an internal interface: it changes together with the committed objects.

#![no_std]

mod catalog;
mod config;
mod counters;
mod events;
mod python;
mod threads;

pub use self::catalog::*;
pub use self::config::*;
pub use self::counters::*;
pub use self::events::*;
pub use self::python::*;
pub use self::threads::*;

/// Declares a fieldless enum together with `ALL` and a checked conversion from its number.
macro_rules! numbered {
    ($(#[$meta:meta])* $name:ident { $($(#[$variant_meta:meta])* $variant:ident),* $(,)? }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(u32)]
        pub enum $name { $($(#[$variant_meta])* $variant),* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];
            pub const COUNT: usize = Self::ALL.len();

            #[inline(always)]
            pub fn from_number(number: u32) -> Option<Self> {
                $(if number == Self::$variant as u32 { return Some(Self::$variant); })*
                None
            }
        }
    };
}
use numbered;
