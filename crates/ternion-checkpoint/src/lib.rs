//! Internal to Ternion.
