pub(crate) fn tests() -> Vec<cellgate_lab::Test> {
    vec![]
}
