//! A job's access to the loopback relay, which it uses in place of the Graphban server.

use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

#[derive(Clone, Debug)]
pub struct RelayCredential {
    pub agent_id: String,
    /// Has the format of the seat's enrolment code, for programs that parse one from the prompt. It grants no access.
    pub placeholder_code: String,
    url: String,
    token: SecretString,
}

impl RelayCredential {
    pub fn new(agent_id: String, placeholder_code: String, url: String, token: SecretString) -> Self {
        Self { agent_id, placeholder_code, url, token }
    }

    /// The relay's entry in `mcpServers`. It contains the token.
    pub fn to_mcp_server(&self) -> Value {
        json!({"type": "http", "url": self.url, "headers": {"X-API-Key": self.token.expose_secret()}})
    }
}
