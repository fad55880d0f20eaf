//! A secret's source to a live value, into a request and out of a response.
