//! A Linux cell: namespaces, network, files, and who called connect.
