//! The CNI plugin. It comes last in a chain, and makes a cell of each pod that names a policy.

use std::collections::HashMap;
use std::env;
use std::path::{Path, PathBuf};

use cellgate_api::Control;
use cellgate_gateway::{CellState, Netns, Source};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::container_dir::ContainerDir;
use crate::error::Problem;
use crate::guest;
use crate::names::{ANNOTATION, is_plain_name};
use crate::pod::Pod;

const VERSIONS: [&str; 5] = ["0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"];
const LATEST: &str = "1.1.0";
/// Beneath a pod's folder on its node: its `emptyDir` volume named `cellgate`.
const VOLUME: &str = "volumes/kubernetes.io~empty-dir/cellgate";

// Error codes of the CNI specification, and one of the plugin's own.
const INCOMPATIBLE_VERSION: u32 = 1;
const BAD_ENVIRONMENT: u32 = 4;
const UNDECODABLE: u32 = 6;
const BAD_CONFIGURATION: u32 = 7;
const NOT_WIRED: u32 = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Configuration {
    cni_version: String,
    name: String,
    /// The gateway's state directory.
    home: PathBuf,
    policies: PathBuf,
    #[serde(default)]
    required_namespaces: Vec<String>,
    kubelet_root: Option<PathBuf>,
    #[serde(default)]
    runtime_config: FromRuntime,
    prev_result: Option<Value>,
    #[serde(rename = "cni.dev/valid-attachments")]
    valid_attachments: Option<Vec<Valid>>,
}

#[derive(Default, Deserialize)]
struct FromRuntime {
    #[serde(rename = "io.kubernetes.cri.pod-annotations")]
    annotations: Option<HashMap<String, String>>,
    dns: Option<Dns>,
}

#[derive(Deserialize)]
struct Dns {
    #[serde(alias = "Searches")]
    searches: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Valid {
    #[serde(rename = "containerID")]
    container: String,
}

struct Failure(u32, String);

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self(NOT_WIRED, problem.to_string())
    }
}

/// Acts on the `CNI_*` variables and the network configuration in `input`. Either result is the
/// JSON, if any, to print.
pub fn answer_cni(input: &[u8]) -> Result<String, String> {
    let asked = serde_json::from_slice::<Value>(input).ok().and_then(|it| it.get("cniVersion").cloned());
    let version = asked.unwrap_or(LATEST.into());
    match execute(input, &version) {
        Ok(result) => Ok(result.map_or_else(String::new, |json| json.to_string())),
        Err(Failure(code, why)) => {
            Err(json!({"cniVersion": version, "code": code, "msg": format!("cellgate: {why}")}).to_string())
        }
    }
}

fn execute(input: &[u8], version: &Value) -> Result<Option<Value>, Failure> {
    let command = variable("CNI_COMMAND")?;
    if command == "VERSION" {
        return Ok(Some(json!({"cniVersion": version, "supportedVersions": VERSIONS})));
    }
    let network: Configuration = serde_json::from_slice(input).map_err(|error| {
        let code = if error.is_data() { BAD_CONFIGURATION } else { UNDECODABLE };
        Failure(code, format!("cannot read the network configuration: {error}"))
    })?;
    if !VERSIONS.contains(&network.cni_version.as_str()) {
        return Err(Failure(INCOMPATIBLE_VERSION, format!("use a cniVersion among {}", VERSIONS.join(", "))));
    }
    match command.as_str() {
        "ADD" => return network.add().map(Some),
        "DEL" => ContainerDir::of(&network.home, &variable("CNI_CONTAINERID")?).release()?,
        "CHECK" => network.check()?,
        "GC" => network.collect_garbage()?,
        // Pods that are not cells, the gateway's among them, must start while there is no gateway.
        "STATUS" => {}
        _ => return Err(Failure(BAD_ENVIRONMENT, format!("CNI_COMMAND {command:?} is not known"))),
    }
    Ok(None)
}

impl Configuration {
    /// The pod keeps its address, so the earlier plugins' result stands.
    fn add(&self) -> Result<Value, Failure> {
        let not_chained = || Failure(BAD_CONFIGURATION, "put this plugin after the pod network's own".into());
        let result = self.prev_result.clone().ok_or_else(not_chained)?;
        let Some(policy) = self.policy()? else { return Ok(result) };

        let (sandbox, namespace) = (variable("CNI_CONTAINERID")?, argument("K8S_POD_NAMESPACE")?);
        let searches = self.runtime_config.dns.as_ref().and_then(|dns| dns.searches.clone());
        let name = argument("K8S_POD_NAME")?;
        let pod = Pod {
            sandbox: &sandbox,
            namespace: &namespace,
            name: &name,
            policy,
            search_domains: searches.unwrap_or_default(),
        };
        let source = Source::Netns(Netns::of_pod(variable("CNI_NETNS")?.as_ref()));
        let (mut record, attachment) = pod.attachment(&self.policies, source)?;
        record.network = Some(self.name.clone());

        let config = ContainerDir::of(&self.home, &sandbox).attach(&record, attachment)?;
        self.volume().map(|volume| guest::write(&config, &volume)).transpose()?;
        Ok(result)
    }

    fn check(&self) -> Result<(), Failure> {
        let sandbox = variable("CNI_CONTAINERID")?;
        let Some(record) = ContainerDir::of(&self.home, &sandbox).record()? else {
            return self.policy()?.map_or(Ok(()), |_| Err(Problem::Unknown(sandbox).into()));
        };
        let cells = Control::at(&self.home).status().map_err(Problem::from)?.cells;
        let why = match cells.into_iter().find(|cell| cell.name == record.cell) {
            Some(cell) if cell.state != CellState::Closed => return Ok(()),
            Some(cell) => cell.message.unwrap_or_default(),
            None => "no gateway has it".to_owned(),
        };
        Err(Failure(NOT_WIRED, format!("the cell {} is closed: {why}", record.cell)))
    }

    fn collect_garbage(&self) -> Result<(), Problem> {
        for folder in ContainerDir::all(&self.home)? {
            let Some(record) = folder.record()? else { continue };
            let is_valid = self.valid_attachments.iter().flatten().any(|valid| valid.container == record.id);
            if record.network.as_ref() == Some(&self.name) && !is_valid {
                folder.release()?;
            }
        }
        Ok(())
    }

    /// The policy that the pod names. Without its annotations, a pod that names one would start unconfined.
    fn policy(&self) -> Result<Option<&str>, Failure> {
        let annotations = self.runtime_config.annotations.as_ref();
        let policy = annotations.ok_or(Problem::NotPassed("the pod's annotations"))?.get(ANNOTATION);
        if policy.is_none() && self.required_namespaces.contains(&argument("K8S_POD_NAMESPACE")?) {
            return Err(Problem::PodNeedsPolicy.into());
        }
        Ok(policy.map(String::as_str))
    }

    /// The kubelet makes a pod's volumes before its network.
    fn volume(&self) -> Option<PathBuf> {
        let pod = argument("K8S_POD_UID").ok().filter(|uid| is_plain_name(uid))?;
        let root = self.kubelet_root.as_deref().unwrap_or(Path::new("/var/lib/kubelet"));
        Some(root.join("pods").join(pod).join(VOLUME)).filter(|volume| volume.is_dir())
    }
}

fn variable(name: &str) -> Result<String, Failure> {
    let value = env::var(name).ok().filter(|value| !value.is_empty());
    value.ok_or_else(|| Failure(BAD_ENVIRONMENT, format!("{name} is not set")))
}

fn argument(name: &str) -> Result<String, Failure> {
    let arguments = variable("CNI_ARGS")?;
    let value = arguments.split(';').find_map(|argument| argument.strip_prefix(name)?.strip_prefix('='));
    value.map(str::to_owned).ok_or_else(|| Failure(BAD_ENVIRONMENT, format!("CNI_ARGS has no {name}")))
}
