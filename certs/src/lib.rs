//! A certificate authority for each cell, and the files that make its programs trust it.
