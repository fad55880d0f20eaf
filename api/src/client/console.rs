//! The calls that `cellgate console` passes on.

use cellgate_gateway::{ErrorKind, RuleRequest, RuleTrial};
use serde_json::Value;

use super::call::Call;
use super::{Control, Result};

impl Control {
    /// The list that `GET /v1/NAME` has under `NAME`, from every process. A warning stands for each that is silent.
    pub(crate) fn gather(&self, name: &str) -> Result<(Vec<Value>, Vec<String>)> {
        let (mut items, mut warnings) = (Vec::new(), Vec::new());
        for (_, answer) in self.ask_each::<Value>(&Call::new("GET", &[name]).quick())? {
            match answer.map(|mut answer| answer.get_mut(name).map(Value::take)) {
                Ok(Some(Value::Array(more))) => items.extend(more),
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::Forbidden => return Err(error),
                Err(error) => warnings.push(error.to_string()),
            }
        }
        Ok((items, warnings))
    }

    /// The log will name `principal`.
    pub(crate) fn pass_on(
        &self,
        method: &'static str,
        path: &[&str],
        body: &Value,
        principal: &str,
    ) -> Result<Value> {
        self.ask_holder(&Call::new(method, path).with(body)?.on_behalf_of(principal).quick(), "it has gone")
    }

    pub(crate) fn try_rules(&self, cell: &str, request: &RuleRequest) -> Result<RuleTrial> {
        self.ask_about(cell, &Call::new("POST", &["owner", "cells", cell, "rules"]).with(request)?)
    }
}
