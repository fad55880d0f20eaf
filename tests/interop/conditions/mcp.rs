//! MCP's own SDKs, over each transport.

use cellgate_lab::{Lab, allow};

async fn the_sdks_list_and_call_only_what_is_allowed(lab: Lab) {
    let tools = std::env::var("CELLGATE_TOOLS").unwrap();
    let (python, modules) =
        (format!("{tools}/mcp-python/bin/python3"), format!("{tools}/mcp-node/lib/node_modules"));
    let (certificate, key) = lab.certificate(&["mcp.test"]);
    lab.write("work/tracker.py", include_str!("tracker.py"));
    lab.write("work/tracker.cjs", include_str!("tracker.cjs"));
    let mut server = lab.command(&python);
    let _server = lab.serve(server.args(["tracker.py", "serve"]).args([certificate, key]), 8443).await;
    let policy = allow(
        "programs = ['*']\nhosts = ['mcp.test']\nports = [8443]\nmcp = { tools = ['get_*'], arguments = { project = ['widgets'] } }",
    ) + &format!("[cell]\nread = ['{tools}']\n");

    for client in [format!("{python} tracker.py call"), format!("NODE_PATH={modules} node tracker.cjs")] {
        let printed = lab.run(&policy, &["sh", "-c", &client]).ok();
        let lines: Vec<_> = printed.lines().collect();
        assert_eq!(lines.len(), 4 * 4, "{printed}");
        for session in lines.chunks(4) {
            assert_eq!(session[..2], ["get_issue", "false an issue of widgets"]);
            assert!(session[2].starts_with("true cellgate") && session[2].contains("project"), "{printed}");
            assert!(
                session[3].starts_with("true cellgate") && session[3].contains("tool delete_project"),
                "{printed}"
            );
        }
    }
    assert_eq!(std::fs::read_to_string(lab.path("work/calls")).unwrap(), "get widgets\n".repeat(8));
    let denied = lab.log().into_iter().filter(|record| record["decision"] == "deny");
    assert!(
        denied.map(|record| record["action"].to_string()).all(|action| action.starts_with("\"tool ")),
        "{:#?}",
        lab.log()
    );
}

cellgate_lab::tests![the_sdks_list_and_call_only_what_is_allowed];
