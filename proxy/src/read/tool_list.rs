//! Takes tools out of an MCP server's list. Every other byte stays as the server wrote it.

use serde::Deserialize;
use serde_json::value::RawValue;

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow)]
    result: Listing<'a>,
}

#[derive(Deserialize)]
struct Listing<'a> {
    #[serde(borrow)]
    tools: &'a RawValue,
}

#[derive(Deserialize)]
struct Tool {
    name: String,
}

/// `json` is a message or a batch. `None` if it lists no tool that is not to be kept.
pub(crate) fn filtered(json: &[u8], keeps: &impl Fn(&str) -> bool) -> Option<String> {
    let json = str::from_utf8(json).ok().filter(|json| json.contains("\"tools\""))?;
    let Ok(batch) = serde_json::from_str::<Vec<&RawValue>>(json) else {
        return filtered_message(json, keeps);
    };
    let each: Vec<_> = batch.iter().map(|message| filtered_message(message.get(), keeps)).collect();
    let messages: Vec<_> =
        batch.iter().zip(&each).map(|(old, new)| new.as_deref().unwrap_or(old.get())).collect();
    each.iter().any(Option::is_some).then(|| format!("[{}]", messages.join(",")))
}

fn filtered_message(json: &str, keeps: &impl Fn(&str) -> bool) -> Option<String> {
    let list = serde_json::from_str::<Message<'_>>(json).ok()?.result.tools.get();
    let tools: Vec<&RawValue> = serde_json::from_str(list).ok()?;
    let is_kept = |tool: &&str| serde_json::from_str::<Tool>(tool).is_ok_and(|tool| keeps(&tool.name));
    let kept: Vec<_> = tools.iter().map(|tool| tool.get()).filter(is_kept).collect();
    let (before, rest) = json.split_at_checked(list.as_ptr().addr() - json.as_ptr().addr())?;
    (kept.len() < tools.len()).then_some(format!("{before}[{}]{}", kept.join(","), rest.get(list.len()..)?))
}
