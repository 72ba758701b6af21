//! Internal to retcd.
