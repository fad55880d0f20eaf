//! Path patterns, and paths that an origin could read in more than one way.

use crate::support::{assert_decides, rules};

#[track_caller]
fn assert_paths(written: &[&str], expected: &str, paths: &[&str]) {
    let written: Vec<_> =
        written.iter().map(|rule| format!("{rule}, programs = '*', hosts = 'a.test'")).collect();
    let policy = rules(&written);
    paths
        .iter()
        .for_each(|path| assert_decides(&policy, &[(&format!("curl https://a.test{path}"), expected)]));
}

#[test]
fn one_star_stays_in_a_segment_and_two_cross() {
    for (pattern, covered, not_covered) in [
        ("/a/*", &["/a/", "/a/b"][..], &["/a", "/a/b/c", "/A/b"][..]),
        ("/a/**", &["/a/", "/a/b/c"], &["/a", "/ab"]),
        ("/a/**/z", &["/a/z", "/a/b/z", "/a/b/c/z"], &["/a/bz", "/a/z/b"]),
        ("/*.whl", &["/a.b.whl"], &["/a/b.whl", "/a.whl2"]),
        ("/café/*", &["/caf%c3%a9/x", "/caf%C3%A9/x"], &["/cafe/x"]),
        ("/p/g%2fp/**", &["/p/g%2Fp/issues"], &["/p/g/p/issues"]),
    ] {
        let rule = format!("allow paths = '{pattern}'");
        assert_paths(&[&rule], "allow", covered);
        assert_paths(&[&rule], "request_not_allowed", not_covered);
    }
}

#[test]
fn a_path_that_could_leave_an_allowed_tree_is_ambiguous() {
    assert_paths(
        &["allow paths = '/v1/**'"],
        "ambiguous_request",
        &[
            "/v1/../admin",
            "/v1/..",
            "/v1/%2e%2e/admin",
            "/v1/.%2E/admin",
            "/v1/..%2fadmin",
            "/v1/..\\admin",
            "/v1/..%5cadmin",
            "/v1/..;x/admin",
            "/v1/%252e%252e/admin",
            "/v1/%25252e%25252e%25252fadmin",
            "/v1/x//../../admin",
            "/v1/..%00/admin",
            "/v1/..%20/admin",
            "/v1/%c0%ae%c0%ae/admin",
            "/v1/%u002e%u002e/admin",
            "/admin/../v1/x",
            "//v1/x",
            "/%761/x",
        ],
    );
}

#[test]
fn a_path_whose_every_reading_is_allowed_passes() {
    let odd = [
        "/v1/a%2fb",
        "/v1/a/../b",
        "/v1//b",
        "/v1/a;x=1",
        "/v1/100%25",
        "/v1/c%23",
        "/v1/a%20b",
        "/v1/.well-known",
        "/v1/%zz",
    ];
    assert_paths(&["allow paths = '/v1/**'"], "allow", &odd);
    assert_paths(&["allow paths = '/**'"], "allow", &["/@scope%2fname"]);
    assert_paths(&["allow paths = '/@scope*'", "allow paths = '/@scope/*'"], "allow", &["/@scope%2fname"]);
    assert_paths(&["allow paths = '/*'"], "ambiguous_request", &["/@scope%2fname"]);
    assert_paths(&["allow methods = 'GET'"], "allow", &["/../%u002e/%00"]);
}

#[test]
fn no_spelling_gets_around_a_deny() {
    let written = ["allow inspect = true", "deny paths = ['/admin/**', '/key']"];
    assert_paths(&written, "denied_by_rule", &["/admin/", "/admin/x", "/admin/a%2fb", "/key"]);
    assert_paths(
        &written,
        "ambiguous_request",
        &[
            "/admin",
            "/ADMIN/x",
            "/key/",
            "/Key",
            "/%61dmin/x",
            "/%2561dmin/x",
            "//admin/x",
            "/./admin/x",
            "/x/../admin/x",
            "/admin;x/y",
            "/admin%2fx",
            "/admin\\x",
            "/key%00.png",
            "/key%3f.png",
            "/key;.png",
            "/key%09",
            "//host/key",
        ],
    );
    assert_paths(&written, "allow", &["/", "/administrator", "/keys", "/x/admin/y", "/@scope%2fname"]);
}

#[test]
fn a_path_cannot_carry_a_secret_out_of_its_tree() {
    let written = ["allow inspect = true", "allow paths = '/v1/**', secret = 'key'"];
    assert_paths(&written, "ambiguous_request", &["/v1/../echo", "/echo/../v1/x"]);
    assert_paths(&written, "allow", &["/a/../echo"]);
}

#[test]
fn a_path_with_too_many_readings_is_refused() {
    let nested = format!("/v1/%{}41", "25".repeat(100));
    let long = format!("/v1/{}", "a%2f;b//".repeat(5000));
    assert_paths(&["allow paths = '/v1/**'"], "ambiguous_request", &[&nested, &long]);
}

#[test]
fn a_scope_covers_its_packages_as_npm_spells_them_and_nothing_beside_them() {
    let written = ["allow paths = ['/@scope/**', '/v1/**']", "deny paths = '/@scope/private'"];
    assert_paths(
        &written,
        "allow",
        &["/@scope%2fpkg", "/@scope%2Fpkg/1.0.0", "/%40scope%2Fpkg", "/@scope/pkg/-/a.tgz"],
    );
    assert_paths(&written, "denied_by_rule", &["/@scope%2fprivate", "/%40scope%2Fprivate"]);
    assert_paths(&written, "request_not_allowed", &["/@other%2fpkg", "/@scope2%2fpkg", "/@scope"]);
    assert_paths(
        &written,
        "ambiguous_request",
        &[
            "/@scope%2f..%2f@other%2fpkg",
            "/@scope%2f%2e%2e",
            "/@scope%2fpkg/../other",
            "/@scope%2fpkg/../@scope%2fprivate",
            "/@scope%2fPRIVATE",
            "/@scope%2f%2fprivate",
            "/@scope%252fpkg",
            "/v1%2fx",
        ],
    );
}
