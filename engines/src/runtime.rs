//! The OCI runtime: gives runc a confined copy of each container's configuration, and passes all else on.

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{Command, Stdio};

use cellgate_api::Control;
use cellgate_cell::{OciConfig, OciProcess};
use cellgate_certs::Roots;
use cellgate_gateway::{Attachment, Container, GuestConfig, Netns, PolicySource, Source, state_dir};
use serde_json::json;

use crate::container_dir::{ContainerDir, ContainerRecord};
use crate::error::{EngineError, Problem, at};
use crate::invocation::{Action, Invocation};
use crate::names::{ANNOTATION, VARIABLE};
use crate::pod::Pod;
use crate::{choice, engine_socket, guest};

/// Engines often start their runtime with no `PATH`.
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const RESOLVER_FILE: &str = "/etc/resolv.conf";

/// How the runtime chooses policies, and what it wraps.
#[non_exhaustive]
pub struct RuntimeOptions {
    /// The folder of policies that containers may name.
    pub policies: PathBuf,
    /// The policy of every container, whatever it names.
    pub policy: Option<PathBuf>,
    /// Whether the engine is containerd under Kubernetes, so that a pod is one cell.
    pub kubernetes: bool,
    /// By default, the `runc` on `PATH`.
    pub runc: Option<PathBuf>,
}

impl RuntimeOptions {
    /// For lone containers that name their policies.
    pub fn new(policies: PathBuf) -> Self {
        Self { policies, policy: None, kubernetes: false, runc: None }
    }
}

/// One call of cellgate as an OCI runtime.
pub struct OciRuntime {
    options: RuntimeOptions,
    state: PathBuf,
}

impl OciRuntime {
    /// For the usual state directory.
    pub fn new(options: RuntimeOptions) -> Result<Self, EngineError> {
        Ok(Self { options, state: state_dir().map_err(Problem::from)? })
    }

    /// Does what runc would with these arguments, and returns its status unless this process became it.
    pub fn run(&self, words: &[OsString]) -> Result<u8, EngineError> {
        let Invocation { global, json_log, action } = Invocation::parse(words)?;
        let outcome = match action {
            Action::Create { id, bundle, words } => self.create(&global, &id, &bundle, &words),
            Action::Exec { id, process } => {
                self.confine_process(&id, process.as_deref()).and_then(|()| Err(self.become_runc(words)))
            }
            Action::PassOn => Err(self.become_runc(words)),
        };
        // Docker and containerd show their user only what is in this log.
        if let (Err(problem), Some(log)) = (&outcome, json_log) {
            let line = json!({"level": "error", "msg": format!("cellgate: {problem}")});
            let log = File::options().append(true).create(true).open(log);
            // The caller prints the same error.
            log.and_then(|mut log| writeln!(log, "{line}")).ok();
        }
        Ok(outcome?)
    }

    /// The hook that has a container's network wired. `socket` and `state` come from runc.
    pub fn announce(socket: &Path, state: &[u8]) -> Result<(), EngineError> {
        Ok(cellgate_cell::Container::announce(socket, state).map_err(Problem::from)?)
    }

    /// The hook that detaches the cell of a container that has gone.
    pub fn release(&self, id: &str) -> Result<(), EngineError> {
        Ok(ContainerDir::of(&self.state, id).release()?)
    }

    fn create(
        &self,
        global: &[OsString],
        id: &str,
        bundle: &Path,
        words: &[OsString],
    ) -> Result<u8, Problem> {
        let folder = ContainerDir::of(&self.state, id);
        let mut state = self.runc();
        state.args(global).args(["state", id]).stdout(Stdio::null()).stderr(Stdio::null());
        if folder.record()?.is_some() && state.status().is_ok_and(|status| status.success()) {
            return Err(Problem::Exists(id.to_owned()));
        }
        let arguments = [global, words, &["--bundle".into(), folder.path().into(), id.into()]].concat();
        let status = self.write_bundle(&folder, id, bundle).and_then(|()| {
            // `run` stays in the foreground, where signals and the terminal must be runc's own.
            if words.first().is_some_and(|command| command == "run") {
                return Err(self.become_runc(&arguments));
            }
            self.runc().args(&arguments).status().map_err(|cause| self.no_runc(cause))
        });
        if status.as_ref().is_ok_and(|status| status.success()) {
            return Ok(0);
        }
        // runc runs no hook for a configuration that it rejects. If this fails too, the first error matters more.
        folder.release().ok();
        status.map(|_| 1)
    }

    /// The engine's own bundle is left as it was.
    fn write_bundle(&self, folder: &ContainerDir<'_>, id: &str, bundle: &Path) -> Result<(), Problem> {
        let bundle = path::absolute(bundle).map_err(at(bundle))?;
        let mut config = OciConfig::load(&bundle)?;
        self.refuse_if_state_is_shared(&config)?;
        if let Some(socket) = config.shared().find_map(|(source, ..)| engine_socket::within(&real(source))) {
            return Err(Problem::SharesEngine(socket));
        }
        let sandbox =
            if self.options.kubernetes { cri_annotation(&config, SANDBOX_ID)? } else { id }.to_owned();
        let socket = ContainerDir::of(&self.state, &sandbox).socket();
        if !self.options.kubernetes {
            config.own_network_namespace();
        }
        config.confine(&socket, sandbox != id)?;

        let (mut record, guest_config) = if sandbox == id {
            let (record, attachment) = if self.options.kubernetes {
                self.pod_cell(&config, id, &socket)?
            } else {
                self.container_cell(&mut config, id, &bundle, &socket)?
            };
            folder.attach(&record, attachment).map(|guest_config| (record, guest_config))?
        } else {
            let pod = ContainerDir::of(&self.state, &sandbox).record()?.ok_or(Problem::Unknown(sandbox))?;
            let guest_config = Control::at(&self.state).guest(&pod.cell)?.into();
            (
                ContainerRecord { id: id.to_owned(), cell: pod.cell, ..ContainerRecord::default() },
                guest_config,
            )
        };
        record.variables = guest::variables(&guest_config);
        folder.save(&record)?;
        set_variables(&mut config.process(), &record);
        self.show_guest_files(&mut config, &guest_config, &folder.path().join("files"))?;
        self.add_hooks(&mut config, id, &socket)?;
        let path = folder.path().join("config.json");
        fs::write(&path, config.to_json()).map_err(at(&path))
    }

    fn container_cell(
        &self,
        config: &mut OciConfig,
        id: &str,
        bundle: &Path,
        socket: &Path,
    ) -> Result<(ContainerRecord, Attachment), Problem> {
        let policy = match &self.options.policy {
            Some(policy) => policy.clone(),
            None => choice::named_by_owner(config, id, bundle, &self.options.policies)?,
        };
        let shared = config.shared().map(|(source, _, is_writable)| (real(source), is_writable)).collect();
        let source = Source::Container(Container::alone(socket.to_owned(), shared));
        // As `docker ps` and `podman ps` show it.
        let is_digest = id.len() == 64 && id.chars().all(|next| next.is_ascii_hexdigit());
        let cell = if is_digest { format!("{id:.12}") } else { id.to_owned() };
        let attachment = Attachment::new(cell.parse()?, PolicySource::new(Some(policy), Vec::new()), source);
        Ok((
            ContainerRecord { id: id.to_owned(), cell, owns_cell: true, ..ContainerRecord::default() },
            attachment,
        ))
    }

    /// The CNI plugin may have made this cell already. It is made again, with programs.
    fn pod_cell(
        &self,
        config: &OciConfig,
        id: &str,
        socket: &Path,
    ) -> Result<(ContainerRecord, Attachment), Problem> {
        let resolver = config.shared().find(|(_, destination, _)| *destination == RESOLVER_FILE);
        let settings = resolver.and_then(|(source, ..)| fs::read_to_string(source).ok());
        let searches =
            settings.iter().flat_map(|text| text.lines()).filter_map(|line| line.strip_prefix("search "));
        let pod = Pod {
            sandbox: id,
            namespace: cri_annotation(config, "io.kubernetes.cri.sandbox-namespace")?,
            name: cri_annotation(config, "io.kubernetes.cri.sandbox-name")?,
            policy: config.annotation(ANNOTATION).ok_or(Problem::PodNeedsPolicy)?,
            search_domains: searches.flat_map(str::split_whitespace).map(str::to_owned).collect(),
        };
        let namespace = Netns::of_pod(config.network_namespace().ok_or(Problem::HostNetwork)?);
        pod.attachment(
            &self.options.policies,
            Source::Container(Container::pod(socket.to_owned(), namespace)),
        )
    }

    fn refuse_if_state_is_shared(&self, config: &OciConfig) -> Result<(), Problem> {
        let state = real(&self.state);
        let mut sources = config.shared().map(|(source, ..)| real(source));
        let overlapping = sources.find(|source| source.starts_with(&state) || state.starts_with(source));
        overlapping.map_or(Ok(()), |source| Err(Problem::SharesState(source)))
    }

    fn show_guest_files(
        &self,
        config: &mut OciConfig,
        guest_config: &GuestConfig,
        files: &Path,
    ) -> Result<(), Problem> {
        guest::write_all(guest_config, files)?;
        config.show(files, guest::INSIDE.as_ref());
        // For clients that read no variable.
        for bundle in Roots::usual_bundles() {
            if config.image_has(bundle) {
                config.show(&files.join(guest::BUNDLE), bundle);
            }
        }
        // ssh reads this file beside the usual one, which the image may have a use for.
        if !guest_config.known_hosts.is_empty() && config.image_has("/etc/ssh/ssh_config".as_ref()) {
            config.show(&files.join(guest::KNOWN_HOSTS), "/etc/ssh/ssh_known_hosts2".as_ref());
        }
        // A pod keeps its search domains, by which it finds services.
        if !self.options.kubernetes {
            let resolver = files.join("resolv.conf");
            guest::write_readable(
                &resolver,
                format!("nameserver {}\n", cellgate_cell::OWN_ADDRESS).as_bytes(),
            )?;
            config.show(&resolver, RESOLVER_FILE.as_ref());
        }
        Ok(())
    }

    fn add_hooks(&self, config: &mut OciConfig, id: &str, socket: &Path) -> Result<(), Problem> {
        let own = env::current_exe().map_err(at("/proc/self/exe".as_ref()))?;
        let environment = [format!("CELLGATE_HOME={}", self.state.display())];
        let announce = format!("--announce={}", socket.display());
        config.add_hook("createRuntime", &own, &["cellgate", "runtime", &announce], &environment);
        config.add_hook("poststop", &own, &["cellgate", "runtime", &format!("--release={id}")], &environment);
        Ok(())
    }

    /// Without a file of its own, the process is described by the confined configuration.
    fn confine_process(&self, id: &str, file: Option<&Path>) -> Result<(), Problem> {
        let record =
            ContainerDir::of(&self.state, id).record()?.ok_or_else(|| Problem::Unknown(id.to_owned()))?;
        let confine = |file| OciProcess::confine_file(file, |process| set_variables(process, &record));
        Ok(file.map_or(Ok(()), confine)?)
    }

    /// Returns only if that fails.
    fn become_runc(&self, arguments: &[OsString]) -> Problem {
        self.no_runc(self.runc().args(arguments).exec())
    }

    fn runc(&self) -> Command {
        let directories = [env::var_os("PATH").unwrap_or_default(), USUAL_PATH.into()];
        let mut candidates =
            directories.iter().flat_map(env::split_paths).map(|directory| directory.join("runc"));
        let found = || candidates.find(|path| path.is_absolute() && path.is_file());
        Command::new(self.options.runc.clone().or_else(found).unwrap_or("runc".into()))
    }

    fn no_runc(&self, cause: std::io::Error) -> Problem {
        Problem::NoRunc { path: self.runc().get_program().into(), cause }
    }
}

const SANDBOX_ID: &str = "io.kubernetes.cri.sandbox-id";

/// containerd sets these itself, over any of the pod's.
fn cri_annotation<'a>(config: &'a OciConfig, name: &'static str) -> Result<&'a str, Problem> {
    config.annotation(name).ok_or(Problem::NotPassed(name))
}

/// The policy's name is removed, so that an image made from the container does not name it.
fn set_variables(process: &mut OciProcess<'_>, record: &ContainerRecord) {
    process.set_variable(VARIABLE, None);
    record.variables.iter().for_each(|(name, value)| process.set_variable(name, Some(value)));
}

fn real(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}
