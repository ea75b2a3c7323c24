//! Failures, in the shapes that each protocol's clients read.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use ternion_engine::Error::{DoesNotFit, NotFinite, Plan, Request, TooLong};
use ternion_service::Error::{Busy, Engine, InputTooLong, Oversized, Stopped, Text, TooManyImageBytes};

use crate::Route;

/// What a protocol calls the settings that the service may blame.
#[derive(Clone, Copy)]
pub struct Names {
    pub prompt: &'static str,
    pub schema: &'static str,
    pub stop: &'static str,
}

impl Names {
    /// With no format asked for, a schema at fault is a tool's.
    pub fn of(self, request: &ternion_service::Request) -> Self {
        Self { schema: if request.format.is_some() { self.schema } else { "tools" }, ..self }
    }
}

/// Why a request has no answer.
#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    /// The field at fault.
    param: Option<String>,
    code: &'static str,
    /// What the log says in place of a message that may quote the request.
    summary: Option<&'static str>,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), param: None, code, summary: None }
    }

    /// A body that is wrong as a whole.
    pub fn malformed(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_json", message)
    }

    pub(crate) fn busy(cause: &str) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", format!("{cause}; try again shortly"))
    }

    pub(crate) fn too_large(message: impl ToString) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
    }

    /// Blames one field.
    pub fn field(name: impl Into<String>, problem: impl ToString) -> Self {
        let (name, problem) = (name.into(), problem.to_string());
        let message = format!("`{name}`: {problem}");
        Self { param: Some(name), ..Self::new(StatusCode::BAD_REQUEST, "invalid_value", message) }
    }

    /// Its message begins as Anthropic's does, since agents shorten their conversations when they read those words.
    fn too_long(name: &str, error: &ternion_service::Error) -> Self {
        let message = error.to_string().trim_start_matches("the ").into();
        Self { message, ..Self::field(name, error).with_code("context_length_exceeded") }
    }

    /// A task of our own panicked.
    pub(crate) fn bug(cause: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", cause)
    }

    pub(crate) fn with_code(self, code: &'static str) -> Self {
        Self { code, ..self }
    }

    pub(crate) fn with_param(self, param: &str) -> Self {
        Self { param: Some(param.into()), ..self }
    }

    pub(crate) fn with_summary(self, summary: &'static str) -> Self {
        Self { summary: Some(summary), ..self }
    }

    pub(crate) fn message(&self) -> &str {
        &self.message
    }

    /// For the log, which has none of a request's text.
    pub(crate) fn cause(&self) -> String {
        match (self.summary, &self.param) {
            (Some(summary), Some(param)) => format!("`{param}`: {summary}"),
            (Some(summary), None) => summary.into(),
            (None, _) => self.message.replace(char::is_control, " "),
        }
    }

    pub(crate) fn of_service(error: ternion_service::Error, names: Names) -> Self {
        let summary = match &error {
            Engine(Request { setting: "messages", .. }) => Some("the conversation cannot be laid out for this model"),
            Engine(Request { setting: "schema", .. }) => Some("the format cannot be enforced"),
            Engine(Request { setting: "tools" | "tool_choice", .. }) => Some("the tools are not valid"),
            Text(_) => Some("the model's tokenizer or chat template failed"),
            Engine(_) | Oversized { .. } | InputTooLong { .. } | Busy(_) | TooManyImageBytes(_) | Stopped(_) => None,
        };
        let error = match error {
            Engine(Request { setting: "prompt" | "messages", .. }) => Self::field(names.prompt, error),
            Engine(Request { setting: "schema", .. }) => Self::field(names.schema, error),
            Engine(Request { setting: "stop", .. }) => Self::field(names.stop, error),
            Engine(Request { setting, .. }) => Self::field(setting, error),
            Engine(TooLong { .. }) | Oversized { .. } => Self::too_long(names.prompt, &error),
            InputTooLong { .. } => {
                let problem = format!("{error}; shorten it, or set `truncate` to true");
                Self::field(names.prompt, problem).with_code("context_length_exceeded")
            }
            Engine(DoesNotFit { .. } | NotFinite | Plan(_)) | Text(_) => {
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, "model_error", error)
            }
            Busy(_) | TooManyImageBytes(_) => Self::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", error),
            Stopped(_) => Self::new(StatusCode::SERVICE_UNAVAILABLE, "device_fault", error),
        };
        Self { summary, ..error }
    }

    /// The response's body.
    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }

    /// Likewise, for Ollama's clients.
    pub(crate) fn ollama_body(&self) -> Value {
        json!({"error": self.message})
    }

    /// Likewise, for Anthropic's clients.
    pub(crate) fn anthropic_body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        json!({"type": "error", "error": {"type": kind, "message": self.message}})
    }
}

impl From<ternion_service::Error> for ApiError {
    fn from(error: ternion_service::Error) -> Self {
        Self::of_service(error, Route::Completion.names())
    }
}

impl From<ternion_text::Error> for ApiError {
    fn from(error: ternion_text::Error) -> Self {
        ternion_service::Error::from(error).into()
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let hint = match self.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Some((header::RETRY_AFTER, HeaderValue::from(1)))
            }
            _ => None,
        };
        response.headers_mut().extend(hint);
        // The log reads it, and a route of Anthropic's writes it again.
        response.extensions_mut().insert(self);
        response
    }
}
