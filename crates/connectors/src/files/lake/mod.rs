//! Folders whose own record says which of their files hold the table. The others hold rows that were deleted,
//! or that have been written again, so reading every file would be wrong.

mod actions;
pub mod delta;
pub mod root;
