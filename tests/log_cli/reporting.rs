//! What the report's data keeps of a log that is too long to show.

use serde_json::{Value, json};

use crate::Desk;

fn data(desk: &Desk) -> Value {
    desk.output("report made.jsonl --out page.html");
    let page = desk.read("page.html");
    serde_json::from_str(page.split_once("application/json\">").unwrap().1.split_once("</script>").unwrap().0)
        .unwrap()
}

fn read(file: String) -> Value {
    json!({ "event": "file", "decision": null, "reason": null, "change": "read", "file": file })
}

#[test]
fn a_busy_cell_keeps_the_steps_around_each_sign() {
    let desk = Desk::new();
    let foreign = |host: &str, path: u32| json!({ "event": "request", "reason": "foreign_credential", "host": host, "method": "GET", "path": format!("/{path}") });
    let noise = || {
        (0..1000).flat_map(|number| {
            [
                read(format!("/src/{number}")),
                json!({ "host": "pypi.org", "port": number }),
                foreign("decoy.example", number),
            ]
        })
    };
    let burst = (0..20).map(|number| json!({ "host": format!("n{number}.drop.example") }));
    let attack = [read("/.env".into()), foreign("api.example", 0), read("/after".into())];
    desk.make(
        noise().chain(attack).chain(noise()).chain([read("/.ssh/id".into())]).chain(burst).chain(noise()),
    );

    let story = data(&desk)["stories"][0][1].take();
    let steps: Vec<_> =
        story["steps"].as_array().unwrap().iter().map(|step| step["what"].as_str().unwrap()).collect();
    assert!(steps.windows(3).any(|three| three == ["/.env", "GET api.example:443/0", "/after"]));
    assert!(steps.contains(&"/.ssh/id") && steps.contains(&"n19.drop.example:443"));
    assert!(story["total"] == 9024 && steps.len() < 1200, "{}", steps.len());
}

#[test]
fn a_flood_of_groups_keeps_counts_exact_and_hides_no_sign() {
    let desk = Desk::new();
    let flood = (0..3000).map(|number| json!({ "host": format!("site-{number}.org") }));
    desk.make(flood.chain([json!({ "host": "api.example", "reason": "host_mismatch" })]));

    let data = data(&desk);
    let (groups, rows) = (data["groups"].as_array().unwrap(), data["rows"].as_array().unwrap());
    assert_eq!((groups.len(), rows.iter().map(|row| row[5].as_u64().unwrap()).sum::<u64>()), (2002, 3001));
    assert!(groups.iter().any(|group| group["sign"] == "host_mismatch"));
}
