//! Failures, in the shape that OpenAI's clients read.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use ternion_engine::Error::{NotFinite, Plan, Request, TooLong};
use ternion_service::Error::{Busy, Engine, Oversized, Stopped, Text};

/// Why a request has no answer.
#[derive(Clone, Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    /// The field at fault.
    param: Option<String>,
    code: &'static str,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), param: None, code }
    }

    /// A body that is wrong as a whole.
    pub fn malformed(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_json", message)
    }

    /// Blames one field.
    pub fn field(name: impl Into<String>, problem: impl ToString) -> Self {
        let (name, problem) = (name.into(), problem.to_string());
        let message = format!("`{name}`: {problem}");
        Self { param: Some(name), ..Self::new(StatusCode::BAD_REQUEST, "invalid_value", message) }
    }

    /// A task of our own panicked.
    pub(crate) fn bug(cause: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", cause)
    }

    pub(crate) fn with_code(self, code: &'static str) -> Self {
        Self { code, ..self }
    }

    /// A service's failure, where the prompt came in the field `prompt_field`.
    pub(crate) fn of_service(error: ternion_service::Error, prompt_field: &str) -> Self {
        match error {
            Engine(Request { setting: "prompt", .. }) => Self::field(prompt_field, error),
            Engine(Request { setting, .. }) => Self::field(setting, error),
            Engine(TooLong { .. }) | Oversized { .. } => {
                Self::field(prompt_field, error).with_code("context_length_exceeded")
            }
            Engine(NotFinite | Plan(_)) | Text(_) => Self::new(StatusCode::INTERNAL_SERVER_ERROR, "model_error", error),
            Busy(_) => Self::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", error),
            Stopped(_) => Self::new(StatusCode::SERVICE_UNAVAILABLE, "device_fault", error),
        }
    }

    /// The response's body.
    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl From<ternion_service::Error> for ApiError {
    fn from(error: ternion_service::Error) -> Self {
        Self::of_service(error, "prompt")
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
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, HeaderValue::from(1))),
            _ => None,
        };
        response.headers_mut().extend(hint);
        response
    }
}
