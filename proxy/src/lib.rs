//! The one pipeline that a cell's traffic passes through, and the cell's DNS.
