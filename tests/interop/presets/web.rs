//! One stand-in for registries and forges. `site/HOST/PATH` is served as it is, and a folder there whose name ends
//! in `.git` by git's own backend. LFS objects go by the hosts and headers that GitHub and Hugging Face give.

use std::fs;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use cellgate_lab::{Body, Http, Lab, Origin, full};
use http::request::Parts;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::{Value, json};

const COMMIT: &str = "0123456789012345678901234567890123456789";

pub(super) async fn start(lab: &Lab) -> Origin {
    let site = lab.path("site");
    fs::create_dir_all(site.join("objects")).unwrap();
    let handler = move |request| answer(site.clone(), request);
    lab.http_with(80, handler.clone()).await;
    lab.https_with(443, &Http::BOTH, handler).await
}

pub(crate) async fn answer(site: PathBuf, request: Request<Incoming>) -> Response<Body> {
    let (head, body) = request.into_parts();
    let body = body.collect().await.unwrap().to_bytes();
    let host = head.uri.host().unwrap_or_else(|| header(&head, "host"));
    let path = head.uri.path().replace("%2f", "/").replace("%2F", "/");
    let object = site.join("objects").join(path.rsplit('/').next().unwrap());
    let as_json = |kind, value: Value| {
        Response::builder().header("content-type", kind).body(full(value.to_string())).unwrap()
    };
    let lfs = "application/vnd.git-lfs+json";

    match path.as_str() {
        path if path.ends_with("/objects/batch") => {
            as_json(lfs, batch(host, &serde_json::from_slice(&body).unwrap()))
        }
        path if path.ends_with("/verify") => as_json(lfs, json!({"ours": [], "theirs": []})),
        path if path.ends_with("/advisories/bulk") => as_json("application/json", json!({})),
        path if path.starts_with("/-/npm/v1/security/audits") => {
            let none = json!({"info": 0, "low": 0, "moderate": 0, "high": 0, "critical": 0});
            let totals = json!({"vulnerabilities": none, "totalDependencies": 1});
            as_json(
                "application/json",
                json!({"actions": [], "advisories": {}, "muted": [], "metadata": totals}),
            )
        }
        path if path.starts_with("/alambic/media/") && head.method == "PUT" => {
            fs::write(object, body).unwrap();
            Response::new(full(""))
        }
        path if path.starts_with("/alambic/media/") => file(&object),
        path if path.ends_with("/info/refs") || path.ends_with("-pack") => {
            git(&site.join(host), &head, &body)
        }
        path => file(&site.join(format!("{host}{path}"))),
    }
}

fn header<'a>(head: &'a Parts, name: &str) -> &'a str {
    head.headers.get(name).map_or("", |value| value.to_str().unwrap())
}

fn file(path: &Path) -> Response<Body> {
    let (path, kind) = if path.is_dir() {
        (path.join("index.html"), "text/html")
    } else {
        (path.into(), "application/json")
    };
    let Ok(content) = fs::read(path) else {
        return Response::builder().status(404).body(full("{}")).unwrap();
    };
    let response = Response::builder().header("content-type", kind).header("content-length", content.len());
    response.header("etag", "\"1\"").header("x-repo-commit", COMMIT).body(full(content)).unwrap()
}

fn batch(host: &str, asked: &Value) -> Value {
    let (down, up) = match host {
        "github.com" => ("github-cloud.githubusercontent.com", "github-cloud.s3.amazonaws.com"),
        _ => ("cdn-lfs.hf.co", "cdn-lfs.hf.co"),
    };
    let describe = |object: &Value| {
        let oid = object["oid"].as_str().unwrap();
        let link =
            |href: String, authorization| json!({"href": href, "header": {"Authorization": authorization}});
        let actions = match asked["operation"].as_str() {
            Some("download") => {
                json!({"download": {"href": format!("https://{down}/alambic/media/1/{oid}?token=1")}})
            }
            _ => json!({
                "upload": link(format!("https://{up}/alambic/media/1/{oid}"), "AWS4-HMAC-SHA256 Credential=signed"),
                "verify": link(format!("https://lfs.github.com/acme/widgets/objects/{oid}/verify"), "RemoteAuth signed"),
            }),
        };
        json!({"oid": oid, "size": object["size"], "authenticated": true, "actions": actions})
    };
    json!({"objects": asked["objects"].as_array().unwrap().iter().map(describe).collect::<Vec<_>>()})
}

fn git(root: &Path, head: &Parts, body: &[u8]) -> Response<Body> {
    let mut input = tempfile::tempfile().unwrap();
    input.write_all(body).and_then(|()| input.rewind()).unwrap();
    let variables = [
        ("GIT_PROJECT_ROOT", root.to_str().unwrap()),
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "anyone"),
        ("REQUEST_METHOD", head.method.as_str()),
        ("PATH_INFO", head.uri.path()),
        ("QUERY_STRING", head.uri.query().unwrap_or_default()),
        ("CONTENT_TYPE", header(head, "content-type")),
        ("HTTP_CONTENT_ENCODING", header(head, "content-encoding")),
        ("GIT_PROTOCOL", header(head, "git-protocol")),
    ];
    let mut output =
        Command::new("git").arg("http-backend").envs(variables).stdin(input).output().unwrap().stdout;
    let content = output.split_off(output.windows(4).position(|four| four == b"\r\n\r\n").unwrap() + 4);
    let fields = str::from_utf8(&output).unwrap().lines().filter_map(|line| line.split_once(": "));
    fields
        .fold(Response::builder(), |response, (name, value)| response.header(name, value))
        .body(full(content))
        .unwrap()
}
