//! Variables whose value is itself code for an interpreter, or makes it take code from elsewhere.

/// Whether a script could be made to run other code than its own by this variable.
pub(super) fn runs_code(name: &str, value: &str) -> bool {
    match name {
        // Python reads commands once the script ends, or takes its library from another folder.
        "PYTHONINSPECT" | "PYTHONPLATLIBDIR" | "PYTHONEXECUTABLE" | "__PYVENV_LAUNCHER__" => true,
        // Each imports the module that it names.
        "PYTHONBREAKPOINT" => value != "0",
        "PYTHONWARNINGS" => !value.split(',').all(super::options::imports_no_category),
        // Bash expands it before each traced command, and `SHELLOPTS` can turn tracing on.
        "PS4" => value.contains(['$', '`']),
        "PERL5DB" | "PERL_USE_UNSAFE_INC" => true,
        // A function of bash's, which takes the place of any command of its name.
        _ => name.starts_with("BASH_FUNC_"),
    }
}
