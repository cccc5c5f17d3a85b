//! The dashboard's files, which are compiled into the program as they are.

use axum::{Router, http::header, routing::get};

/// The content security policy. Nothing may come from another origin, and no string can become
/// markup, even through a bug in the dashboard.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'";

struct File {
    route: &'static str,
    content_type: &'static str,
    text: &'static str,
}

macro_rules! files {
    ($($content_type:literal: $($name:literal),+;)+) => {
        &[
            File {
                route: "/",
                content_type: "text/html; charset=utf-8",
                text: include_str!("../../dashboard/index.html"),
            },
            $($(File {
                route: concat!("/dashboard/", $name),
                content_type: $content_type,
                text: include_str!(concat!("../../dashboard/", $name)),
            },)+)+
        ]
    };
}

const FILES: &[File] = files! {
    "image/svg+xml": "icon.svg";
    "text/css; charset=utf-8": "base.css", "panels.css";
    "text/javascript; charset=utf-8": "access.js", "api.js", "chat.js", "dom.js", "experts.js",
        "format.js", "links.js", "loading.js", "main.js", "models.js", "nodes.js", "picture.js",
        "speed.js", "theme.js", "tiles.js";
};

pub(super) fn has_file(path: &str) -> bool {
    FILES.iter().any(|file| file.route == path)
}

pub(super) fn routes() -> Router {
    FILES.iter().fold(Router::new(), |router, file| {
        let headers = [
            (header::CONTENT_TYPE, file.content_type),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            // An upgraded node must not be left with the old scripts.
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(file.route, get((headers, file.text)))
    })
}
