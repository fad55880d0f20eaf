//! The life of a cell: joins it to the proxy.
