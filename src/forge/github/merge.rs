//! Merges a pull request with the first method that the repository allows.

use reqwest::{Method, StatusCode};
use serde_json::json;

use super::{
    error::{ApiOperation, ForgeError},
    repository::GitHub,
    retry::RetryBudget,
};
use crate::{
    forge::pull_requests::{MergeReply, MergeRequest},
    model::Result,
};

/// The meanings of a 405 response, which GitHub distinguishes only by its text.
enum MergeRejection {
    BranchModified,
    MethodNotAllowed,
    NotMergeable,
}

fn classify_rejection(message: &str) -> MergeRejection {
    if message.contains("branch was modified") {
        MergeRejection::BranchModified
    } else if message.contains("are not allowed") || message.contains("must not contain merge commits") {
        MergeRejection::MethodNotAllowed
    } else {
        MergeRejection::NotMergeable
    }
}

pub(super) async fn send_merge_request(github: &GitHub, request: &MergeRequest) -> Result<MergeReply> {
    let MergeRequest { number, expected_head, squash_message } = request;
    let url = github.build_repo_url(&["pulls", &number.to_string(), "merge"]).await?;
    let methods = if squash_message.is_some() { ["squash", "merge", "rebase"] } else { ["merge", "squash", "rebase"] };
    let mut last_rejection = String::new();
    for method in methods {
        let mut body = json!({"sha": expected_head, "merge_method": method});
        if let Some((title, message)) = squash_message {
            body["commit_title"] = format!("{title} (#{number})").into();
            body["commit_message"] = message.as_str().into();
        }
        // Never retried here: the base can move between attempts, so the caller must check it again.
        match github.client().send_once((Method::PUT, url.clone(), Some(&body)), &RetryBudget::new()).await {
            Ok(_) | Err(ForgeError::Transient(_) | ForgeError::Rejected(StatusCode::CONFLICT, _)) => {
                return Ok(MergeReply::Sent);
            }
            Err(ForgeError::Rejected(StatusCode::METHOD_NOT_ALLOWED, message)) => last_rejection = message,
            Err(error) => return Err(github.convert_error(ApiOperation::MergePull(*number), error)),
        }
        match classify_rejection(&last_rejection) {
            MergeRejection::BranchModified => return Ok(MergeReply::Sent),
            MergeRejection::MethodNotAllowed => {}
            MergeRejection::NotMergeable => break,
        }
    }
    Ok(MergeReply::Declined(format!("{} rejected the merge: {last_rejection}", github.format_name())))
}
