//! The most tokens that a request to a model can cost, and what its answer says that it did. It knows the APIs of
//! Anthropic, OpenAI and Gemini by their shapes, on whatever host.

use cellgate_audit::Tokens;
use cellgate_policy_lang::{Flaw, Members, Request, members};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::events::Events;

/// How the paths end that generate or embed.
const MODEL_PATHS: [&str; 11] = [
    "/v1/messages",
    "/completions",
    "/responses",
    "/responses/compact",
    "/embeddings",
    "/interactions",
    ":generatecontent",
    ":streamgeneratecontent",
    ":batchembedcontents",
    ":rawpredict",
    ":streamrawpredict",
];
const FREE_PATHS: [&str; 3] = ["/count_tokens", "/input_tokens", ":counttokens"];
/// What a batch costs shows in no answer.
const BATCH_PATHS: [&str; 3] = ["/batches", ":batchgeneratecontent", ":asyncbatchembedcontent"];

const BOM: &[u8] = "\u{feff}".as_bytes();

/// How the last event of a stream begins.
const LAST_LINES: [&str; 4] =
    ["data: [DONE]", "event: message_stop", "event: response.completed", "event: response.incomplete"];

/// The most that a request can cost.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Estimate {
    /// No token is shorter than a byte.
    pub(crate) input: u64,
    /// For each answer. `None` if the request sets no bound.
    pub(crate) output: Option<u64>,
    /// How many answers it asks for.
    pub(crate) answers: u64,
    /// It can cost more than its answer shows, by reasoning or by work in the background.
    pub(crate) may_hide_work: bool,
}

/// Reads an answer as it passes.
pub(crate) struct Answer {
    events: Events,
    is_stream: bool,
    pub(crate) tokens: Option<Tokens>,
    /// A stream has had its last event.
    pub(crate) has_ended: bool,
    /// A stream has reported an error, so its counts may not be its last.
    pub(crate) has_failed: bool,
}

/// Whether a request's answer is worth reading for tokens, when no limit needs it.
pub(crate) fn is_model_call(request: Request<'_>) -> bool {
    request.method == "POST" && request.could_have_path(|path| ends_in(path, &MODEL_PATHS))
}

/// Whether a body that begins so could be a JSON object.
pub(crate) fn may_start_object(start: &[u8]) -> bool {
    BOM.starts_with(start)
        || matches!(start.strip_prefix(BOM).unwrap_or(start).trim_ascii_start(), [] | [b'{', ..])
}

/// `None` if it is no call of a model. `body` has any compression undone.
pub(crate) fn estimate(request: Request<'_>, body: Result<&[u8], Flaw>) -> Result<Option<Estimate>, Flaw> {
    if body == Ok(&[]) || !request.could_have_path(|path| !ends_in(path, &FREE_PATHS)) {
        return Ok(None);
    }
    if request.could_have_path(|path| ends_in(path, &BATCH_PATHS)) {
        return Err(Flaw::too_large("What a batch will cost cannot be known"));
    }
    let is_known = request.could_have_path(|path| ends_in(path, &MODEL_PATHS));
    // An origin may read such a body all the same, as a call that would then go uncounted.
    let is_object = body.as_ref().is_ok_and(|it| may_start_object(it));
    let read = body.and_then(|body| {
        Ok((
            body.len(),
            members(str::from_utf8(body).map_err(|_| Flaw::ambiguous("The body is not UTF-8"))?)?,
        ))
    });
    let (length, top) = match read {
        Ok((length, top)) if is_known || has_any(&top, &["messages", "contents", "model"]) => (length, top),
        Err(flaw) if is_known || is_object => return Err(flaw),
        _ => return Ok(None),
    };
    let (end, is_wrapped) =
        (request.path.rsplit(['/', ':']).next().unwrap_or_default(), request.path.starts_with("/v1internal"));
    // Each API ignores the bounds of some other, so only its own counts. Gemini CLI's sign-in wraps the request.
    let (places, bounds): (&[&str], &[&str]) = match end {
        "messages" | "rawPredict" | "streamRawPredict" => (&[], &["max_tokens"]),
        "completions" => (&[], &["max_tokens", "max_completion_tokens"]),
        "responses" => (&[], &["max_output_tokens"]),
        "interactions" => (&["generation_config"], &["max_output_tokens"]),
        "generateContent" | "streamGenerateContent" if is_wrapped => {
            (&["request", "generationConfig"], &["maxOutputTokens"])
        }
        "generateContent" | "streamGenerateContent" => (&["generationConfig"], &["maxOutputTokens"]),
        _ => (&[], &[]),
    };
    let is_bounded = bounds.iter().any(|bound| has_exactly(&top, places, bound));
    // Each of a list of prompts is answered.
    let count = |json| serde_json::from_str::<Vec<IgnoredAny>>(json).ok().map(|prompts| prompts.len() as u64);
    let prompts = top.any_spelling("prompt").filter_map(count).max().unwrap_or(1).max(1);
    let mut tables = vec![top];
    for name in ["request", "generationConfig"] {
        let inner =
            tables.iter().flat_map(|table| table.any_spelling(name)).filter(|json| json.starts_with('{'));
        tables.extend(inner.map(members).collect::<Result<Vec<_>, _>>()?);
    }
    // A value that is no plain number may yet be read as a large one, so it bounds nothing.
    let most = |names: &[&str]| -> Option<Option<u64>> {
        let values = tables.iter().flat_map(|table| names.iter().flat_map(|name| table.any_spelling(name)));
        let numbers =
            values.filter(|json| *json != "null").map(|json| json.parse().ok().filter(|it| *it > 0));
        numbers.collect::<Option<Vec<_>>>().map(|numbers| numbers.into_iter().max())
    };
    let embeds = request.path.ends_with("/embeddings") || request.path.ends_with(":batchEmbedContents");
    let answers = most(&["n", "best_of", "candidateCount"]);
    Ok(Some(Estimate {
        input: length as u64,
        output: if embeds { Some(0) } else { most(bounds).flatten().filter(|_| is_bounded) },
        answers: answers
            .ok_or_else(|| Flaw::ambiguous("The number of answers is not a whole number"))?
            .unwrap_or(1)
            .saturating_mul(prompts),
        may_hide_work: is_known,
    }))
}

/// An origin may ignore a bound in any other place or spelling, so there it can only raise one.
fn has_exactly(table: &Members<'_>, places: &[&str], name: &str) -> bool {
    let Some((place, rest)) = places.split_first() else { return matches!(table.get(name), Ok(Some(_))) };
    matches!(table.get(place), Ok(Some(json)) if members(json).is_ok_and(|inner| has_exactly(&inner, rest, name)))
}

fn ends_in(path: &[u8], ends: &[&str]) -> bool {
    ends.iter().any(|end| path.ends_with(end.as_bytes()))
}

fn has_any(table: &Members<'_>, names: &[&str]) -> bool {
    names.iter().any(|name| table.any_spelling(name).next().is_some())
}

impl Answer {
    pub(crate) fn new(is_stream: bool) -> Self {
        Self { events: Events::default(), is_stream, tokens: None, has_ended: false, has_failed: false }
    }

    /// How much is held.
    pub(crate) fn len(&self) -> usize {
        self.events.len()
    }

    pub(crate) fn push(&mut self, chunk: &[u8]) {
        self.events.push(chunk);
        while let Some(event) = self.is_stream.then(|| self.events.next()).flatten() {
            if memchr::memmem::find(&event.0, b"\"usage").is_some() {
                self.read(&event.field("data"));
            }
            self.has_ended |= LAST_LINES.iter().any(|line| event.0.starts_with(line.as_bytes()));
            self.has_failed |= event.0.starts_with(b"event: error");
        }
    }

    pub(crate) fn end(&mut self) {
        if self.is_stream {
            return self.push(b"\n\n");
        }
        let json = self.events.take_rest();
        self.read(&json);
    }

    /// A stream repeats its counts as they grow. Gemini's, without `alt=sse`, is one list.
    fn read(&mut self, json: &[u8]) {
        let messages: Result<Vec<Message>, _> = match json.trim_ascii_start() {
            [b'[', ..] => serde_json::from_slice(json),
            _ => serde_json::from_slice(json).map(|message| vec![message]),
        };
        for found in messages.iter().flatten().filter_map(Message::tokens) {
            let known = self.tokens.unwrap_or_default();
            self.tokens =
                Some(Tokens { input: known.input.max(found.input), output: known.output.max(found.output) });
        }
    }
}

/// Only these places are the provider's own words. What the model wrote lies elsewhere.
#[derive(Deserialize)]
struct Message {
    #[serde(alias = "usageMetadata")]
    usage: Option<Usage>,
    #[serde(alias = "response", alias = "interaction")]
    message: Option<Box<Self>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Usage {
    input_tokens: Option<u32>,
    prompt_tokens: Option<u32>,
    #[serde(rename = "promptTokenCount", alias = "total_input_tokens")]
    prompt: Option<u32>,
    cache_creation_input_tokens: Option<u32>,
    cache_read_input_tokens: Option<u32>,
    #[serde(rename = "toolUsePromptTokenCount", alias = "total_tool_use_tokens")]
    tool_use: Option<u32>,
    output_tokens: Option<u32>,
    completion_tokens: Option<u32>,
    #[serde(rename = "candidatesTokenCount", alias = "total_output_tokens")]
    candidates: Option<u32>,
    #[serde(rename = "thoughtsTokenCount", alias = "total_thought_tokens")]
    thoughts: Option<u32>,
}

impl Message {
    fn tokens(&self) -> Option<Tokens> {
        let Some(it) = &self.usage else { return self.message.as_ref()?.tokens() };
        let sum =
            |counts: &[Option<u32>]| counts.iter().flatten().map(|it| u64::from(*it)).reduce(|a, b| a + b);
        let fresh = it.input_tokens.max(it.prompt_tokens).max(it.prompt);
        let input = sum(&[fresh, it.cache_creation_input_tokens, it.cache_read_input_tokens, it.tool_use]);
        let output = sum(&[it.output_tokens.max(it.completion_tokens).max(it.candidates), it.thoughts]);
        input.or(output).map(|_| Tokens { input: input.unwrap_or(0), output: output.unwrap_or(0) })
    }
}
