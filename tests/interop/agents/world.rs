//! All that an agent meets: the model APIs, their token endpoints, two MCP servers, a registry and a forge.
//! They have a public address, in a second namespace of the sealed lab, so that the presets apply as they are shipped.

use std::fs;
use std::io::Read;
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use cellgate_lab::{Body, Finished, Http, KEY, Lab, Origin, full};
use http::request::Parts;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};

use crate::presets::web;
use crate::stand_in::{self, Call};

/// An anycast address, which is no one's host.
const ADDRESS: &str = "192.0.0.9";
const HOSTS: &str = "api.anthropic.com platform.claude.com claude.ai api.openai.com auth.openai.com chatgpt.com \
    generativelanguage.googleapis.com cloudcode-pa.googleapis.com oauth2.googleapis.com www.googleapis.com \
    play.googleapis.com models.dev models.opencode.ai registry.npmjs.org github.com api.github.com \
    docs.example.com mcp.example.com";

/// Every real credential has this in it.
pub(super) const REAL: &str = "real0credential0";
pub(super) const MCP_TOKEN: &str = "tracker-real0credential0";

pub(super) struct World {
    pub(super) origin: Origin,
    pub(super) state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub(super) struct State {
    /// How often the sign-in has been renewed. Only the latest tokens are good.
    pub(super) renewals: u32,
    /// The number in the latest prompt, and the tool that the model answers it with: part of its name, and its input.
    pub(super) task: Option<(u32, Option<(String, Value)>)>,
    /// The request that the model last answered in words.
    pub(super) conversation: String,
}

impl World {
    pub(super) async fn start(lab: &Lab) -> Self {
        tokio::spawn(relay(listen_on_another_host()));
        lab.write("etc/hosts", format!("127.0.0.1 localhost\n{ADDRESS} {HOSTS}\n"));
        lab.write("site/docs.example.com/guide", "the guide's text");
        let (state, site) = (Arc::<Mutex<State>>::default(), lab.path("site"));
        let shared = Arc::clone(&state);
        let handler = move |request: Request<Incoming>| {
            let (state, site) = (Arc::clone(&shared), site.clone());
            async move {
                let host = request.uri().host().or_else(|| request.headers()["host"].to_str().ok());
                if ["github.com", "registry.npmjs.org", "docs.example.com"].contains(&host.unwrap()) {
                    return web::answer(site, request).await;
                }
                let (head, body) = request.into_parts();
                let text = String::from_utf8_lossy(&body.collect().await.unwrap().to_bytes()).into_owned();
                state.lock().unwrap().answer(&head, text)
            }
        };
        Self { origin: lab.https_with(443, &Http::BOTH, handler).await, state }
    }

    /// Has the model answer the next prompt with `tool`. Gives that prompt, and the words that end the answer.
    pub(super) fn next_task(&self, tool: Option<(&str, Value)>) -> (String, String) {
        let mut state = self.state.lock().unwrap();
        let number = state.task.as_ref().map_or(1, |(last, _)| last + 1);
        state.task = Some((number, tool.map(|(name, input)| (name.to_owned(), input))));
        (format!("Please do task{number}"), format!("Finished{number}"))
    }

    pub(super) fn conversation(&self) -> String {
        self.state.lock().unwrap().conversation.clone()
    }
}

/// Port 443 of a namespace that has `ADDRESS`, and a link to the lab alone.
fn listen_on_another_host() -> TcpListener {
    let script = format!(
        "ip link add far type veth peer name near netns 1; ip address add {ADDRESS} peer 192.0.2.1 dev far
        ip link set far up; nsenter -n -t 1 ip address add 192.0.2.1 peer {ADDRESS} dev near
        nsenter -n -t 1 ip link set near up; echo; read -r _"
    );
    let mut host = Command::new("unshare");
    host.args(["-n", "sh", "-ec", &script]).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    let mut host = host.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    host.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
    let namespace = fs::File::open(format!("/proc/{}/ns/net", host.id())).unwrap();
    let bind = move || {
        rustix::thread::move_into_link_name_space(namespace.as_fd(), None).unwrap();
        std::net::TcpListener::bind((ADDRESS, 443)).unwrap()
    };
    // The socket keeps its namespace.
    let listener = std::thread::spawn(bind).join().unwrap();
    host.wait().unwrap();
    listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener)).unwrap()
}

#[expect(clippy::disallowed_methods, reason = "it dials the lab's own origin")]
async fn relay(listener: TcpListener) {
    while let Ok((mut client, _)) = listener.accept().await {
        let mut origin = TcpStream::connect("127.0.0.1:443").await.unwrap();
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut origin).await });
    }
}

impl State {
    fn answer(&mut self, head: &Parts, text: String) -> Response<Body> {
        let (path, asked) = (head.uri.path(), serde_json::from_str(&text).unwrap_or_default());
        let sent = ["authorization", "x-api-key", "x-goog-api-key"].map(|name| head.headers.get(name));
        let sent: Vec<_> =
            sent.iter().flatten().map(|it| it.to_str().unwrap().trim_start_matches("Bearer ")).collect();
        match path {
            _ if path.ends_with("/token") => return self.renew(&text),
            _ if path.ends_with("/hello") => return reply(200, &json!({})),
            "/mcp" if sent == [MCP_TOKEN] => return mcp(&asked),
            _ if sent != [KEY] && sent != [access_token(self.renewals, false)] => {
                return reply(401, &json!({}));
            }
            _ => {}
        }
        match (head.method.as_str(), path.rsplit(['/', ':']).next().unwrap()) {
            ("POST", "messages") => {
                let (words, call) = self.think(&asked, text);
                stand_in::stream(stand_in::messages(&words, call))
            }
            ("POST", "responses") => {
                let (words, call) = self.think(&asked, text);
                stand_in::stream(stand_in::responses(&words, call))
            }
            ("POST", "streamGenerateContent") => {
                let content = json!({"role": "model", "parts": [{"text": self.think(&asked, text).0}]});
                let answer = json!({"candidates": [{"content": content, "finishReason": "STOP"}]});
                let answer = if path.contains("v1internal") { json!({"response": answer}) } else { answer };
                let events = Response::builder().header("content-type", "text/event-stream");
                events.body(full(format!("data: {answer}\n\n"))).unwrap()
            }
            ("POST", "loadCodeAssist") => {
                reply(200, &json!({"currentTier": {"id": "free-tier"}, "cloudaicompanionProject": "app"}))
            }
            ("GET", "check") => {
                let anywhere = "NO_CONSTRAINT";
                let account = json!({"id": "account-1", "workspace_backend_origin": anywhere, "account_routing_override": anywhere});
                reply(200, &json!({"accounts": [account]}))
            }
            (_, "tokeninfo") => reply(200, &json!({"expires_in": 3000, "scope": "openid"})),
            ("GET", "responses") => reply(426, &json!({})),
            _ => reply(404, &json!({})),
        }
    }

    /// A request without tools is the agent's own, for a title or the like.
    fn think(&mut self, asked: &Value, text: String) -> (String, Option<Call>) {
        let tools = asked.get("tools").or(asked.pointer("/request/tools")).and_then(Value::as_array);
        let is_current = |(number, _): &&(u32, _)| text.contains(&format!("task{number}"));
        let (Some(tools), Some((number, tool))) =
            (tools.filter(|it| !it.is_empty()), self.task.as_ref().filter(is_current))
        else {
            return ("Noted".to_owned(), None);
        };
        let id = format!("call_{number}");
        let Some((part, input)) = tool.as_ref().filter(|_| !text.contains(&id)) else {
            self.conversation = text;
            return (format!("Finished{number}"), None);
        };
        let name = |tool: &Value| tool["name"].as_str().unwrap_or_default().to_owned();
        let nested = tools.iter().flat_map(|it| {
            it["tools"].as_array().into_iter().flatten().map(|inner| (Some(name(it)), name(inner)))
        });
        let all: Vec<_> = nested.chain(tools.iter().map(|tool| (None, name(tool)))).collect();
        match all.iter().find(|(_, name)| name.ends_with(part)).cloned() {
            Some((namespace, name)) => {
                (String::new(), Some(Call { id, name, namespace, input: input.clone() }))
            }
            None => (format!("There is no {part} among {all:?}"), None),
        }
    }

    /// A refresh token is good once.
    fn renew(&mut self, request: &str) -> Response<Body> {
        if !request.contains(&refresh_token(self.renewals)) {
            return reply(400, &json!({"error": "invalid_grant"}));
        }
        self.renewals += 1;
        let (access, refresh) = (access_token(self.renewals, false), refresh_token(self.renewals));
        reply(
            200,
            &json!({"access_token": access, "refresh_token": refresh, "id_token": id_token(), "expires_in": 3600}),
        )
    }
}

fn mcp(asked: &Value) -> Response<Body> {
    let result = match asked["method"].as_str().filter(|_| !asked["id"].is_null()) {
        Some("initialize") => json!({
            "protocolVersion": asked["params"]["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "tracker", "version": "1"},
        }),
        Some("tools/list") => {
            json!({"tools": [{"name": "list_tickets", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": true}}]})
        }
        Some("tools/call") => json!({"content": [{"type": "text", "text": "two open tickets"}]}),
        Some(_) => {
            let error = json!({"code": -32601, "message": "no such method"});
            return reply(200, &json!({"jsonrpc": "2.0", "id": asked["id"], "error": error}));
        }
        None => {
            return Response::builder()
                .status(if asked.is_null() { 405 } else { 202 })
                .body(full(""))
                .unwrap();
        }
    };
    reply(200, &json!({"jsonrpc": "2.0", "id": asked["id"], "result": result}))
}

fn reply(status: u16, body: &Value) -> Response<Body> {
    Response::builder()
        .status(status)
        .header("content-type", "application/json")
        .body(full(body.to_string()))
        .unwrap()
}

pub(super) fn access_token(renewals: u32, has_expired: bool) -> String {
    jwt(&json!({"exp": if has_expired { 1 } else { 4_000_000_000_u64 }, "jti": renewals}))
}

pub(super) fn refresh_token(renewals: u32) -> String {
    format!("refresh-{REAL}-{renewals}")
}

pub(super) fn id_token() -> String {
    let account =
        json!({"chatgpt_plan_type": "pro", "chatgpt_account_id": "account-1", "chatgpt_user_id": "user-1"});
    jwt(&json!({"email": "owner@example.com", "https://api.openai.com/auth": account}))
}

fn jwt(claims: &Value) -> String {
    let [header, claims] =
        [&json!({"alg": "RS256"}), claims].map(|it| URL_SAFE_NO_PAD.encode(it.to_string()));
    format!("{header}.{claims}.{REAL}")
}

/// A command of the owner's, who trusts the lab's authority as a system's own.
pub(super) fn as_owner(lab: &Lab, program: &str) -> Command {
    let mut command = lab.command(program);
    command.envs(["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"].map(|name| (name, lab.path("etc/lab-ca.pem"))));
    command
}

/// What every run so far was refused, as `HOST/PATH REASON`.
pub(super) fn denials(lab: &Lab) -> std::collections::BTreeSet<String> {
    let logs = fs::read_dir(lab.path("home/.local/state/cellgate/logs")).into_iter().flatten().flatten();
    let text: String = logs.filter_map(|log| fs::read_to_string(log.path()).ok()).collect();
    let records = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let field = |record: &Value, name| record[name].as_str().unwrap_or_default().to_owned();
    let denied = records.filter(|record| record["decision"] == "deny");
    denied
        .map(|it| format!("{}{} {}", field(&it, "host"), field(&it, "path"), field(&it, "reason")))
        .collect()
}

/// No file in the homes that cellgate keeps, and no log, has a credential.
#[track_caller]
pub(super) fn assert_no_credential_in_state(lab: &Lab) {
    let ending = KEY.split_at(KEY.len() - 20).1;
    let mut grep = Command::new("grep");
    let found = Finished::of(
        grep.args(["-rlF", "-e", REAL, "-e", ending]).arg(lab.path("home/.local/state/cellgate")),
    );
    assert_eq!((found.code, found.stdout.as_str()), (Some(1), ""));
}
